"""The pre-commit check, for what shell commands changed behind the edit hook."""

import os

from roomlog.agents.composing import compose
from roomlog.bus.errors import NoSuchRoom
from roomlog.coding import edited_files, formatting, holdings
from roomlog.coding.hooks import Options, given_name
from roomlog.coding.hooks.one_shot_client import OneShotClient, run_one_shot
from roomlog.coding.identity.agent import Agent
from roomlog.coding.identity.registry import AgentRegistry
from roomlog.coding.repository import Worktree, covers
from roomlog.protocol.messages import RoomTick

_MOST_SHOWN = 20


def pre_commit(options: Options) -> list[str]:
    """The reasons to refuse the commit, if there are any."""
    worktree = Worktree.innermost(os.getcwd(), options)
    if worktree.git is None:
        raise ValueError(f"{worktree.root} is not in a git repository")
    registry = AgentRegistry(worktree.home)
    name = options.get("agent") if registry.is_in_shared_daemon() else given_name(options)
    names = [name] if name else registry.behind_this_command()
    return check_commit(worktree, names, [f"{worktree.root}/{path}" for path in _staged(worktree)])


def check_commit(worktree: Worktree, names: list[str], paths: list[str]) -> list[str]:
    """The committer is one of the agents in `names`, or a person if there are none."""
    committer = Agent(worktree, names[0] if len(names) == 1 else "git")

    async def check(client: OneShotClient) -> list[str]:
        found = await held_by_others(client, names, list(map(worktree.resource, paths)))
        return [
            f"this commit changes {formatting.paths(worktree, touched)}, but {why}"
            for _, touched, why in found
        ]

    try:
        lines = run_one_shot(committer, check, keep=False) if paths else []
    except NoSuchRoom:
        return []
    if lines:
        return [*lines[:_MOST_SHOWN], _WHAT_TO_DO]
    for other in committer.neighbours("edited") if names else ():
        left = {} if other.name in names else edited_files.left_by(other, paths)
        if left and (fresh := edited_files.announce(committer, left)):
            what = formatting.paths(worktree, list(map(worktree.resource, fresh)))
            lines.append(f"this commit takes in changes that {other.name} left in {what}")
    return lines and [*lines[:_MOST_SHOWN], _IF_YOU_MEAN_IT]


async def held_by_others(
    client: OneShotClient, names: list[str], resources: list[str]
) -> list[tuple[str, list[str], str]]:
    """For each lease on these that is not of `names`: its holder, what it covers, and why."""
    state = client.state
    if any(lease.holder not in names for lease in holdings.holders(state, resources)):
        await client.post(compose(RoomTick))
    leases = holdings.holders(state, resources)
    for revocation in holdings.revocations(client.agent, leases, state.clock):
        await client.post(revocation)
    return [
        (
            lease.holder,
            [name for name in resources if covers(lease.resources, name)] or [*lease.resources],
            formatting.in_the_way(client.agent.worktree, state, lease, state.clock),
        )
        for lease in holdings.holders(state, resources)
        if lease.holder not in names
    ]


def _staged(worktree: Worktree) -> list[str]:
    """Both ends of a rename. Of a merge, only what neither side brought."""

    def differing(*commit: str) -> list[str]:
        options = ("--cached", "--name-only", "--no-renames", "--no-relative", "-z")
        return os.fsdecode(worktree.run_git("diff", *options, *commit, "--")).split("\0")[:-1]

    paths = differing()
    if worktree.run_git("rev-parse", "--quiet", "--verify", "MERGE_HEAD", may_fail=True):
        return sorted(set(paths) & set(differing("MERGE_HEAD")))
    return paths


_WHAT_TO_DO = (
    "Unstage those paths, or wait until they are released. A person who is committing that "
    "agent's own work can pass --no-verify."
)
_IF_YOU_MEAN_IT = (
    "They may be half done. Look at them, then leave them out or, if they belong in your commit, "
    "repeat it."
)
