import sys
import traceback

sys.excepthook = lambda kind, error, trace: print("hook", traceback.extract_tb(trace)[-1].lineno)
_ = 1 / 0
