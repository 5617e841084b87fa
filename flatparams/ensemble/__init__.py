"""K models of one architecture, run and combined as one."""
