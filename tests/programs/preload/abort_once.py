import os

if not os.path.exists("once"):
    open("once", "w").close()
    os.abort()
