"""Lets a test have a service give its freed memory back to the system.

malloc keeps what an earlier request freed, and a later one that reused it would seem to need none.
"""

import ctypes
import os
import socket
import threading


def trim_for_each_caller(listener):
    libc = ctypes.CDLL(None)
    while True:
        with listener.accept()[0]:
            libc.malloc_trim(0)


listener = socket.create_server(f"\0replique-trim-{os.getpid()}", family=socket.AF_UNIX)
threading.Thread(target=trim_for_each_caller, args=(listener,), daemon=True).start()
