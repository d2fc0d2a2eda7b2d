"""Letting go of what an error keeps alive."""

from typing import TypeVar

E = TypeVar("E", bound=BaseException)


def stripped(error: E) -> E:
    """The error, with no traceback on it or on its causes.

    A traceback holds every frame that the error passed through, and so their rows and messages.
    Those frames often hold the error in turn, and such a cycle would wait for the garbage
    collector. So an expected error is stripped wherever it is kept, or has been reported.
    """
    unseen: list[BaseException | None] = [error]
    while unseen:
        if (one := unseen.pop()) is not None and one.__traceback__ is not None:
            one.__traceback__ = None
            unseen += one.__cause__, one.__context__
    return error
