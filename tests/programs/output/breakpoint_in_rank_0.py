import os

x = 6
if os.environ["RANK"] == "0":
    breakpoint()
print("end")
