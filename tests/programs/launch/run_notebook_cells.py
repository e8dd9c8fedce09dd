import sys

from jupyter_client.manager import KernelManager

manager = KernelManager(transport="ipc")
manager.start_kernel()
client = manager.client()
client.start_channels()
client.wait_for_ready(60)
for cell in sys.argv[1:]:
    client.execute_interactive(cell, timeout=60)
manager.shutdown_kernel(now=True)
