"""Starting an engine on this machine or another, and asking a running one what it is."""
