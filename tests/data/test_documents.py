"""Web pages, PDF files and Word documents."""

import json
import textwrap

import docx
import matplotlib
import pytest
from helpers import documents
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

import maskwright

PAGE = """<!DOCTYPE html><html><head><meta charset="{charset}"><title>Trades</title>
<style>.menu {{ color: red; margin: 0 auto }}</style><script>window.track = function () {{ return 1; }};</script></head>
<body><nav class="menu"><ul><li><a href="/">Home</a></li><li><a href="/about">About us</a></li></ul></nav>
<main><article>{body}</article></main>
<footer><p>Copyright Acme. <a href="/privacy">Privacy</a></p></footer></body></html>"""
DOCUMENTS = [[" ".join(lines) + " Café & crème." for lines in documents(3, seed)] for seed in range(6)]


def page(paragraphs, charset="utf-8"):
    body = "".join(f'<p class="text">{text.replace("&", "&amp;")}</p>' for text in paragraphs)
    return PAGE.format(body=body.replace(" old ", " <b>old</b> "), charset=charset)


def save_html(path, paragraphs):
    path.write_text(page(paragraphs))


def save_old_html(path, paragraphs):
    path.write_text(page(paragraphs, "utf-16"), encoding="utf-16")


def save_pdf(path, paragraphs):
    with matplotlib.rc_context({"pdf.fonttype": 42}), PdfPages(path) as pdf:
        for paragraph in paragraphs:
            figure = Figure((8, 11))
            figure.text(0.1, 0.5, textwrap.fill(paragraph, 70))
            pdf.savefig(figure)


def save_docx(path, paragraphs):
    document = docx.Document()
    document.add_paragraph(paragraphs[0])
    table = document.add_table(1, 2)
    table.cell(0, 0).merge(table.cell(0, 1)).text = paragraphs[1]
    document.add_paragraph(paragraphs[2])
    document.save(path)


def folder_of(folder, suffix, save):
    folder.mkdir()
    for number, paragraphs in enumerate(DOCUMENTS):
        save(folder / f"{number}{suffix}", paragraphs)
    return folder


@pytest.mark.parametrize(
    ("suffix", "save"),
    [(".html", save_html), ("", save_html), (".HTM", save_old_html), (".pdf", save_pdf), (".docx", save_docx)],
)
def test_a_document_gives_the_tokens_of_its_plain_text(suffix, save, tmp_path):
    plain = folder_of(tmp_path / "plain", ".txt", lambda path, paragraphs: path.write_text("\n".join(paragraphs)))
    expected = maskwright.prepare(plain, tmp_path / "expected", tokenizer="wordpiece")
    result = maskwright.prepare(folder_of(tmp_path / "in", suffix, save), tmp_path / "out", tokenizer=expected.out)
    assert (result.documents, result.tokens, result.unknown_rate) == (6, expected.tokens, 0)


def test_scanned_and_broken_files_are_named_and_skipped(tmp_path):
    folder = folder_of(tmp_path / "in", ".html", save_html)
    save_pdf(folder / "scan.pdf", ["1", "2"])
    (folder / "cut.pdf").write_bytes((folder / "scan.pdf").read_bytes()[:300])
    (folder / "empty.docx").touch()
    (folder / "menu.css").write_text(".menu { color: red }")
    result = maskwright.prepare(folder, tmp_path / "out")
    assert result.documents == 6
    messages = "\n".join(finding.message for finding in result.findings if finding.code == "skipped-input")
    for expected in ("scan.pdf: it has next to no text", "cut.pdf: it is damaged", "empty.docx: it is damaged"):
        assert expected in messages
    with pytest.raises(maskwright.InputError, match="probably scanned"):
        maskwright.prepare(folder / "scan.pdf", tmp_path / "none")


def test_workers_give_the_same_corpus(tmp_path):
    (tmp_path / "in").mkdir()
    for number in range(100):
        save_html(tmp_path / f"in/{number}.html", documents(1, number)[0])
    one, two = (maskwright.prepare(tmp_path / "in", tmp_path / str(count), workers=count) for count in (1, 2))
    assert one.audit == two.audit


def test_markup_that_is_read_as_text_gets_a_warning(text, tmp_path):
    pages = tmp_path / "pages.jsonl"
    pages.write_text("".join(json.dumps({"text": page(lines)}) + "\n" for lines in documents(20)))
    soup = tmp_path / "soup.txt"
    soup.write_text("".join(f'<li class="row"><a href="/x">{lines[0]}</a></li>\n' for lines in documents(50)))
    for path, is_markup in ((pages, True), (soup, True), (text, False)):
        findings = maskwright.prepare(path, tmp_path / path.stem).findings
        assert ("markup" in [finding.code for finding in findings]) == is_markup, path
