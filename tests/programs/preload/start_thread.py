import threading
import time

threading.Thread(target=time.sleep, args=[9], daemon=True).start()
