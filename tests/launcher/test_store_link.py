"""Only who has the key gets a message through to a prompt, and each only once."""

import asyncio

from dlaunch.launcher.terminal.messages import PromptNews, PromptOrder
from dlaunch.launcher.terminal.store_link import StoreLink
from dlaunch.store import connect
from dlaunch.store.mailbox import Mailboxes
from support.jobs import Job


def test_messages_under_another_key_and_repeated_ones_are_passed_over(closed_port):
    async def type_in(store, key, text):
        user = StoreLink(store, "link", key, PromptNews, is_agent=False)
        user.send(PromptOrder("typed", text=text))
        user.close()
        await user.run(print)

    async def main(store):
        await type_in(store, "wrong", "forged")
        await type_in(store, "right", "meant")
        boxes, heard = Mailboxes(store.prefixed("debug/link")), []
        cursor, (*forged, meant, end) = boxes.receive("in")
        boxes.receive("in", cursor, 0)
        boxes.post([("in", data) for data in (*forged, meant, meant, end)])
        await StoreLink(store, "link", "right", PromptOrder, is_agent=True).run(heard.append)
        return [order.text for order in heard]

    async def end_while_sending(store, turns):
        link = StoreLink(store, "other", "right", PromptNews, is_agent=False)
        running = asyncio.ensure_future(link.run(print))
        for _ in range(5):
            await asyncio.sleep(0)
        link.send(PromptOrder("list"))
        for _ in range(turns):
            await asyncio.sleep(0)
        running.cancel()
        _, left = await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()}, timeout=5)
        return left

    address = f"127.0.0.1:{closed_port}"
    with Job("store", "serve", "--listen", address, "--no-auth") as server:
        server.expect(address)
        with connect(f"tcp://{address}", token="") as store:
            assert asyncio.run(main(store)) == ["meant"]
            # What outlived its link would fail with the store, in a traceback.
            assert not any(asyncio.run(end_while_sending(store, turns)) for turns in range(3))
