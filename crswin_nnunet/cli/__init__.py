"""Arguments and display. One file a command; heavy imports happen inside the command."""
