"""`zckpt doctor`: whether zckpt works on this cluster.

What it checks may hang inside a library, or crash. So each rank is two processes. The one that the user started
(`supervisor`) imports no torch and takes the signals. Its child (`checks`) runs the checks with the other ranks'
children, and tells it how far it has come. In the end the supervisor kills the child, so that nothing writes any
more, removes what is left (`scratch`), and prints (`report`).
"""

from zckpt.cli.doctor.supervisor import run_doctor

__all__ = ["run_doctor"]
