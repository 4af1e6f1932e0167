"""The one error that users are meant to see."""


class CrswinError(Exception):
    """A problem that the user can mend. The message names the file, the cause and the remedy.

    The command line prints it without a traceback.
    """
