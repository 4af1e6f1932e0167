"""``python -m crswin_nnunet.cli`` is ``crswin``, in a chosen interpreter."""

from crswin_nnunet.cli.app import main

main()
