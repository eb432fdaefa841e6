"""`stook.Array`: operators over device storage, and the functions that make one."""
