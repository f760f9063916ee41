import os

import pytest

from support.coding import git, init


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    """These tests may themselves be run by a coding agent, or from a git hook."""
    for name in list(os.environ):
        if name.startswith(("CLAUDE", "CODEX", "GIT_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", "test")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "test@example.invalid")


@pytest.fixture
def bare_repo(tmp_path):
    """A repository that `roomlog init` has not seen."""
    top = tmp_path.resolve() / "one"
    for name in ("src/auth.py", "src/api.py", "src/deep/x.py", "docs/guide.md"):
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(f"{name}\n")
    git(top, "init", "--quiet", "--initial-branch", "main")
    git(top, "add", ".")
    git(top, "commit", "--quiet", "--message", "Start")
    return top


@pytest.fixture
def repo(bare_repo):
    assert init(bare_repo, "--editor", "claude") == 0
    return bare_repo


@pytest.fixture
def other_worktree(repo):
    git(repo, "worktree", "add", "--quiet", "-b", "feature", "../two")
    assert init(repo.parent / "two", "--editor", "claude") == 0
    return repo.parent / "two"
