def inner():
    raise ValueError("bad") from KeyError("why")


inner()
