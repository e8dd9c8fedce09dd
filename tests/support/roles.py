"""Files for --roles, and what tests/programs/roles/member.py prints."""

import json
import re

from support.programs import program

MEMBER = str(program("roles/member.py"))


def member(*words, **keys):
    """The table of a role that runs member.py."""
    return {"command": [MEMBER, *map(str, words)], **keys}


def write_roles(folder, name="job.toml", /, **tables):
    def value(each):
        if isinstance(each, dict):
            return "{" + ", ".join(f"{key} = {value(inner)}" for key, inner in each.items()) + "}"
        return json.dumps(each, default=str)

    lines = (
        f"[{role}]\n" + "".join(f"{key} = {value(each)}\n" for key, each in table.items())
        for role, table in tables.items()
    )
    (path := folder / name).write_text("\n".join(lines))
    return path


def shown(*jobs):
    """What each start of each rank has shown, by the label in its prefix."""
    found = {}
    for job in jobs:
        for label, facts in re.findall(r"^\[(\S+)\] shows (.*)$", job.stdout, re.MULTILINE):
            found.setdefault(label, []).append(json.loads(facts))
    return found
