"""The ways in which a rank's wait can fail. `blame` turns them into the error that all ranks raise."""


class AbsentError(Exception):
    """Not all ranks have joined the session."""


class LateError(Exception):
    """The time has run out, or another rank has given up."""


class LostError(Exception):
    """The connection to a rank has ended, or could not be made."""

    def __init__(self, peer: int, cause: object) -> None:
        text = str(cause).partition("\n")[0]
        if text.startswith("["):  # the place in gloo's source
            text = text.partition("] ")[2]
        super().__init__(" ".join(text.split())[:200])
        self.peer = peer


class UnreachableError(Exception):
    """The network does not lead to a rank that has just been heard from."""

    def __init__(self, peer: int, host: str, cause: str) -> None:
        super().__init__(f"rank {peer} at {host} ({cause})")
