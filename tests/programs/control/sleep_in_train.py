import time


def train():
    print("ready", flush=True)
    time.sleep(100)


train()
