"""`python -m zckpt` is the `zckpt` command."""

from zckpt.cli import main

if __name__ == "__main__":
    main()
