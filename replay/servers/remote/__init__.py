"""Any GPU host that ssh reaches. The server and the timed client both run there."""
