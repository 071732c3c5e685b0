"""The I/O around the scheduler: hosts, planning, tasks, copies and the commit."""
