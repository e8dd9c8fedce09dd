"""Who can attach to this node's prompts: the launcher's terminal, and each `dlaunch debug`."""

from __future__ import annotations

from dlaunch.launcher.agent.debugger.session import Session, User
from dlaunch.launcher.output.console import STDERR, STDOUT, Console
from dlaunch.launcher.terminal.messages import FromNode, PromptNews, PromptOrder, TerminalLink


class TerminalUser:
    def __init__(self, console: Console, link: TerminalLink) -> None:
        self._console, self._link = console, link

    @property
    def is_congested(self) -> bool:
        return any(map(self._console.is_backed_up, (STDOUT, STDERR)))

    def send(self, news: PromptNews) -> None:
        self._link.send(FromNode("prompt", prompt=news))


class Users:
    """Each is offered the prompts that nobody has. `dlaunch debug` may also take one from another user."""

    def __init__(self, console: Console, link: TerminalLink) -> None:
        self._console = console
        self.terminal = TerminalUser(console, link) if link.info.has_keyboard else None
        self._wanted: dict[User, str] = {self.terminal: ""} if self.terminal else {}  # a rank, a role or any
        self._offers: dict[Session, PromptNews] = {}
        self._offered: dict[Session, set[User]] = {}

    def offer(self, session: Session, news: PromptNews) -> None:
        self._offers[session] = news
        for user in self._wanted if session.user is None else ():
            # Commands on a pipe may be slow in coming, and the terminal is not to take their place.
            if not (session.is_piped and user is self.terminal):
                self._offer_to(user, session)

    def withdraw(self, session: Session) -> None:
        self._offers.pop(session, None)
        for user in self._offered.pop(session, ()):
            user.send(PromptNews(session.ending, session.number))
        self._part(session)

    def obey(self, user: User, order: PromptOrder) -> None:
        if order.kind == "list":
            self._wanted[user] = order.text
            wanted = [session for session in self._offers if self._wants(user, session)]
            for each in [session for session in wanted if session.user is None] or wanted[:1]:
                self._offer_to(user, each)
        elif session := next((each for each in self._offers if each.number == order.prompt), None):
            if order.kind == "attach" and user in self._offered.get(session, ()):
                self._attach(user, session, order)
            elif order.kind == "detach" and user is session.user:
                self._detach(session)
            elif user is session.user:
                session.obey(order)

    def remove(self, user: User) -> None:
        self._wanted.pop(user, None)
        for session in list(self._offers):
            self._offered.get(session, set()).discard(user)
            if user is session.user:
                self._detach(session)

    def _wants(self, user: User, session: Session) -> bool:
        return self._wanted[user] in ("", session.label, session.rank.world.role)

    def _offer_to(self, user: User, session: Session) -> None:
        if self._wants(user, session) and user not in (offered := self._offered.setdefault(session, set())):
            offered.add(user)
            user.send(self._offers[session])

    def _attach(self, user: User, session: Session, order: PromptOrder) -> None:
        taken = PromptNews("taken", session.number, f"the prompt of {session.name} is now in another shell")
        for other in self._offered[session] - {user}:
            other.send(taken)
        self._offered[session] = {user}
        self._part(session)
        if user is self.terminal:
            self._console.hold(but=session.rank.streams)
        else:
            for stream in session.rank.streams:
                stream.tap = session.show
        session.attach(user, order.size)

    def _detach(self, session: Session) -> None:
        self._part(session)
        session.detach()
        if news := self._offers.get(session):
            self.offer(session, news)

    def _part(self, session: Session) -> None:
        """From its user."""
        if session.user is self.terminal is not None:
            self._console.release(but=session.rank.streams)
        for stream in session.rank.streams:
            stream.tap = None if stream.tap == session.show else stream.tap
        session.user = None
