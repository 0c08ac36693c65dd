"""MkDocs hooks. Pages are written to be read in the repository, and these adapt them to the site.

A `nav` entry below `repository/` names a file outside docs/, such as the README. It becomes a page
of the site, so that its links are checked too. Every warning fails `mkdocs build --strict`.
"""

import logging
import os
import re
from pathlib import Path

import reference
from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
OUTSIDE = "repository/"
_RELATIVE_LINK = re.compile(r"\[([^\[\]]*)\]\((?!\w+:)([^)#\s]+)(#[^)]*)?\)")
_REMOTE_RESOURCE = re.compile(r"<(?!a\b)\w+[^>]*\b(?:src|href)=[\"']?(?:https?:)?//[^>]*>")

log = logging.getLogger("mkdocs.hooks")


def on_pre_build(config):
    for path, text in reference.pages().items():
        if not path.exists() or path.read_text() != text:
            log.warning("%s is out of date. Run scripts/docs.", path.relative_to(ROOT))


def on_files(files, config):
    for uri in re.findall(rf"{OUTSIDE}[\w./-]+", str(config.nav)):
        files.append(File.generated(config, uri, abs_src_path=str(_source(uri))))
    return files


def on_page_markdown(markdown, page, config, files):
    uri = page.file.src_uri

    def relink(match):
        text, path, anchor = match.groups("")
        target = (_source(uri).parent / path).resolve()
        if not target.exists():
            log.warning("%s links to %s, which does not exist.", uri, path)
        elif target.is_relative_to(DOCS) or _uri(target) in files.src_uris:
            return f"[{text}]({os.path.relpath(_uri(target), Path(uri).parent)}{anchor})"
        return text  # Source files are not on the site.

    # In a table, GitHub needs a pipe in code escaped, and Python-Markdown would show the escape.
    return _RELATIVE_LINK.sub(relink, markdown).replace(r"\|", "|")


def on_post_page(output, page, config):
    for tag in _REMOTE_RESOURCE.findall(output):
        log.warning("%s loads from another host: %s", page.file.src_uri, tag)


def _source(uri: str) -> Path:
    return ROOT / uri.removeprefix(OUTSIDE) if uri.startswith(OUTSIDE) else DOCS / uri


def _uri(source: Path) -> str:
    if source.is_relative_to(DOCS):
        return source.relative_to(DOCS).as_posix()
    return OUTSIDE + source.relative_to(ROOT).as_posix()
