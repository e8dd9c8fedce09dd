from torch.distributed.elastic.multiprocessing.errors import record


@record
def main():
    raise ValueError("bad batch")


main()
