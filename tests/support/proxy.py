"""What stands between a store and its clients in a test."""

import contextlib
import socket
import threading


class Proxy:
    """A link to a store that can be cut, can lose or delay a reply, or can fall silent. It keeps a record."""

    def __init__(self, port):
        self._port = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self.carried = bytearray()
        self.connections = self.packets = 0  # from clients
        self.replies_to_lose = 0
        self.passes_replies = threading.Event()
        self.passes_replies.set()
        self.silent = False
        self._ends = []
        self._threads = []
        self._spawn(self._accept)

    def _spawn(self, function, *args):
        self._threads.append(threading.Thread(target=function, args=args, daemon=True))
        self._threads[-1].start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                server = socket.create_connection(("127.0.0.1", self._port))
                self._ends += [client, server]
                self.connections += 1
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._spawn(self._carry, client, server, False)
                self._spawn(self._carry, server, client, True)

    def _carry(self, source, sink, replies):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self.carried += data
                self.packets += not replies
                if replies:
                    self.passes_replies.wait()
                if replies and self.replies_to_lose:
                    self.replies_to_lose -= 1
                    break
                if not self.silent:
                    sink.sendall(data)
        self._shut(sink)  # the other end may not notice, as after a real fault

    def _shut(self, end):
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)

    def cut(self):
        for end in list(self._ends):
            self._shut(end)

    def close(self):
        self.passes_replies.set()
        self._shut(self._listener)
        self._threads[0].join()
        self.cut()
        for thread in self._threads:
            thread.join()
        for end in (self._listener, *self._ends):
            end.close()
