def copy(target: int, source: int, size: int, /) -> object:
    """As memcpy, between addresses. It releases the GIL."""
