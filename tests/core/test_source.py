from mamba_scan import _source


def test_a_digest_follows_imports_and_nothing_else(tmp_path, monkeypatch):
    package = tmp_path / "mamba_scan" / "made_up"
    package.mkdir(parents=True)
    files = {
        "kernel": "def f():\n    from mamba_scan.made_up import (\n        near,\n    )\n",
        "near": "from mamba_scan.made_up.far import CONSTANT\n",
        "far": "CONSTANT = 1\n",
        "unrelated": "",
    }
    monkeypatch.setattr(_source, "_PARENT", tmp_path)

    def digest(changed=None):
        for name, text in files.items():
            (package / f"{name}.py").write_text(text + "# changed" * (name == changed))
        return _source.source_digest.__wrapped__("mamba_scan.made_up.kernel")

    assert digest("unrelated") == digest()
    assert len({digest(name) for name in files}) == 4
