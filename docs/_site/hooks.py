"""MkDocs hooks that bring files from outside docs/ into the site.

The pages link to each other by their paths in the repository, so that they can be read there. The
README, CHANGELOG and CONTRIBUTING become pages, and so does each source file that a page links to.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]
TOP_PAGES = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "CONTRIBUTING.md": "contributing.md",
}
LANGUAGES = {".py": "python", ".proto": "protobuf"}
LINK = re.compile(r"(?<=\]\()(?!https?:)[^)#\s]+(?=[)#])")


def on_files(files, config):
    pages = [*TOP_PAGES, *(f"docs/{page.src_uri}" for page in files.documentation_pages())]
    linked = {
        _resolve(page, link)
        for page in pages
        for link in LINK.findall((ROOT / page).read_text(encoding="utf-8"))
    }
    for path in sorted(linked | set(TOP_PAGES)):
        if path.startswith("docs/") or not (ROOT / path).is_file():
            continue  # MkDocs reports a link that leads nowhere
        text = (ROOT / path).read_text(encoding="utf-8")
        if path not in TOP_PAGES:
            language = LANGUAGES.get(Path(path).suffix, "text")
            text = f"---\nsearch: {{exclude: true}}\n---\n# {path}\n\n````{language}\n{text}````\n"
        files.append(File.generated(config, _in_site(path), content=text))
    return files


def on_page_markdown(markdown, page, config, files):
    name = page.file.src_uri
    if name.startswith("source/"):
        return markdown
    path = next((path for path, top in TOP_PAGES.items() if top == name), f"docs/{name}")
    return LINK.sub(lambda link: _in_site(_resolve(path, link[0])), markdown)


def _resolve(page, link):
    """The path in the repository to which a link on that page leads."""
    return posixpath.normpath(posixpath.join(posixpath.dirname(page), link))


def _in_site(path):
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return TOP_PAGES.get(path, f"source/{path}.md")
