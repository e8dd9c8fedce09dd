import gc
import signal
import sys
import threading

main = sys.modules["__main__"]
print(sys.argv, sys.path, __name__, __file__, __spec__ and __spec__.name, __package__, __doc__)
print(sorted(globals()), vars(main) is globals(), type(__loader__).__name__, type(__builtins__))
print([signal.getsignal(number) for number in range(1, 32)], signal.pthread_sigmask(0, []))
print(signal.set_wakeup_fd(-1), gc.isenabled(), threading.enumerate()[0].name, threading.active_count())
print(sys.stdin.name, sys.stdin.encoding, sys.stdout.encoding, sys.excepthook, sys.orig_argv[1:])
