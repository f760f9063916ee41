import time

from support.coding import editor, pre_edit


async def test_subagents_are_kept_apart_and_can_use_what_their_parent_holds(repo):
    async with editor(repo, server=False) as claude:

        def edit(subagent):
            return claude.hook("claude-edit", repo / "src/auth.py", agent_id=subagent)

        assert await edit(None) == await edit("sub-1") == (0, "", "")
        refused = await edit("sub-2")
        assert refused.code == 2
        assert "src/auth.py is being edited by another subagent" in refused.err
        assert await claude.hook("claude-subagent-stop") == (0, "", "")
        assert "held by" in pre_edit(repo, "stranger", "src/auth.py")
        assert await edit("sub-2") == (0, "", "")


def test_a_subagent_that_never_says_it_stopped(repo, monkeypatch):
    def release(paths, **who):
        call = {"tool_name": "mcp__roomlog__release", "tool_input": {"paths": paths}}
        assert pre_edit(repo, "a", "", **call, **who) == ""

    for path in ("src/auth.py", "src/api.py"):
        assert pre_edit(repo, "a", path, agent_id="x") == ""
    release([], agent_id="y")
    assert "one of your subagents" in pre_edit(repo, "a", "src/auth.py")
    release(["src/auth.py"])
    assert pre_edit(repo, "a", "src/auth.py") == ""
    assert "another subagent" in pre_edit(repo, "a", "src/api.py", agent_id="y")
    later = time.time() + 901
    monkeypatch.setattr(time, "time", lambda: later)
    assert pre_edit(repo, "a", "src/api.py", agent_id="y") == ""
