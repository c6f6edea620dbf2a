"""Web pages, PDF files and Word documents."""

import json
import os
import re
import subprocess
import sys
import textwrap
from itertools import chain

import docx
import matplotlib
import pypdfium2
import pytest
from docx.enum.style import WD_STYLE_TYPE
from docx.opc.packuri import PackURI
from docx.opc.part import Part
from helpers import codes, documents
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

import maskwright
from maskwright.data.readers import web_pages, word
from maskwright.data.readers.documents import EXTRACTORS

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
            if paragraph.startswith("Scanned"):
                figure.add_axes((0, 0, 1, 1), xticks=[], yticks=[]).imshow([[0, 1], [1, 0]], aspect="auto")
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


def unread(findings):
    return [finding.message for finding in findings if finding.code == "skipped-input"]


def test_pages_without_text_are_named_wherever_the_corpus_is_used(train, run, tmp_path):
    folder = folder_of(tmp_path / "in", ".html", save_html)
    save_pdf(folder / "deed.pdf", [DOCUMENTS[0][0], "", "Scanned with a free app, on 5 March", DOCUMENTS[1][0], "5"])
    first, again = (unread(maskwright.prepare(folder, tmp_path / "out").findings) for _ in range(2))
    assert first == again
    (message,) = first
    assert "deed.pdf, 3 pages" in message
    assert "page 2, page 3, page 5" in message
    for text in (folder, tmp_path / "out"):
        assert unread(train(text=text, out=tmp_path / f"{text.name}-run", steps=1).findings) == first
        assert "skipped-input" in codes(tmp_path / f"{text.name}-run")


@pytest.mark.parametrize("shown", [0, 90, 180, 270])
@pytest.mark.parametrize("drawn", [0, 90, 180, 270])
def test_a_turned_page_reads_like_an_upright_one(drawn, shown, tmp_path):
    sentence = "The supplier is not liable for the well known faults of 𝔸 or of any other part"
    figure = Figure((8, 11))
    figure.text(0.4, 0.4, textwrap.fill(sentence, 20), rotation=drawn)
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(tmp_path / "a.pdf")
    with pypdfium2.PdfDocument(tmp_path / "a.pdf") as pdf:
        pdf[0].set_rotation(shown)
        pdf.save(tmp_path / "turned.pdf")
    assert EXTRACTORS["pdf"](tmp_path / "turned.pdf", None) == (sentence, [])


def words(text, formats=""):
    return f'<w:r><w:rPr>{formats}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def paragraph(*content):
    return f"<w:p>{''.join(content)}</w:p>"


def table(*rows):
    return f"<w:tbl>{''.join(f'<w:tr>{row}</w:tr>' for row in rows)}</w:tbl>"


def field(kind):
    return f'<w:r><w:fldChar w:fldCharType="{kind}"/></w:r>'


NAMESPACES = f'{docx.oxml.ns.nsdecls("w", "m")} xmlns:mc="http://schemas.openxmlformats.org/markup-compatibility/2006"'
BOX = f"<w:txbxContent>{paragraph(words('Boxed.'))}</w:txbxContent>"
NOT = words("not ")
INSIDE_A_SENTENCE = {
    "insertion": f"<w:ins>{NOT}</w:ins><w:del><w:r><w:delText>very</w:delText><w:br/></w:r></w:del>",
    "deleted insertion": f"{NOT}<w:ins><w:del>{words('very ')}</w:del></w:ins>",
    "move": f"<w:moveFrom>{words('very ')}</w:moveFrom><w:moveTo>{NOT}</w:moveTo>",
    "control": f"<w:sdt><w:sdtContent><w:smartTag><w:hyperlink>{NOT}</w:hyperlink></w:smartTag></w:sdtContent></w:sdt>",
    "prompt": f"{NOT}<w:sdt><w:sdtPr><w:showingPlcHdr/></w:sdtPr><w:sdtContent>{words('Tap')}</w:sdtContent></w:sdt>",
    "simple field": f'<w:hyperlink><w:fldSimple w:instr="REF a">{NOT}</w:fldSimple></w:hyperlink>',
    "field": f"{field('begin')}<w:r><w:instrText>REF a</w:instrText></w:r>{field('separate')}{NOT}{field('end')}",
    "ruby": f"<w:r><w:ruby><w:rt>{words('nɒt')}</w:rt><w:rubyBase>{NOT}</w:rubyBase></w:ruby></w:r>",
    "equation": "<m:oMath><m:r><m:t>not </m:t></m:r></m:oMath>",
    "hidden": words("very ", "<w:vanish/>") + words("not ", '<w:vanish w:val="0"/>'),
    "hidden by a style": words("very ", '<w:rStyle w:val="Aside"/>') + NOT,
    "deleted break": f"<w:pPr><w:rPr><w:del/></w:rPr></w:pPr></w:p><w:p>{NOT}",
}
BODIES = {
    **{
        name: (paragraph(words("It is "), content, words("liable.")), ["It is not liable."])
        for name, content in INSIDE_A_SENTENCE.items()
    },
    "text box": (
        paragraph(
            words("It is "),
            f"<w:r><mc:AlternateContent><mc:Choice>{BOX}</mc:Choice><mc:Fallback>{BOX}</mc:Fallback></mc:AlternateContent></w:r>",
            words("so."),
        ),
        ["It is so.", "Boxed."],
    ),
    "tables": (
        table(
            f"<w:sdt><w:sdtContent><w:tc>{table(f'<w:tc>{paragraph(NOT)}</w:tc>')}</w:tc></w:sdtContent></w:sdt>",
            f"<w:trPr><w:del/></w:trPr><w:tc>{paragraph(words('Gone.'))}</w:tc>",
        ),
        ["not "],
    ),
    "characters": (
        paragraph(
            "<w:pPr><w:tabs><w:tab/></w:tabs></w:pPr>",
            "<w:r><w:t>a</w:t><w:noBreakHyphen/><w:t>b</w:t><w:tab/></w:r>",
            '<w:r><w:t>c</w:t><w:br w:type="page"/><w:t>d</w:t></w:r>',
        ),
        ["a-b\tc", "d"],
    ),
    "notes": (
        paragraph(
            words("It is"),
            '<w:r><w:footnoteReference w:id="1"/><w:endnoteReference w:id="1"/></w:r>',
            '<w:del><w:r><w:footnoteReference w:id="2"/></w:r></w:del>',
            words(" so."),
        )
        + paragraph(words("Next.")),
        ["It is so.", "The footnote 1.", "The endnote 1.", "Next."],
    ),
}


def save_body(path, body):
    document = docx.Document()
    hidden, aside = (document.styles.add_style(name, WD_STYLE_TYPE.CHARACTER) for name in ("Hidden", "Aside"))
    hidden.font.hidden, aside.base_style = True, hidden
    document.element.body[:0] = docx.oxml.parse_xml(f"<w:body {NAMESPACES}>{body}</w:body>")
    for kind in ("footnote", "endnote"):
        notes = "".join(f'<w:{kind} w:id="{n}">{paragraph(words(f"The {kind} {n}."))}</w:{kind}>' for n in (1, 2))
        content = f"<w:{kind}s {NAMESPACES}>{notes}</w:{kind}s>".encode()
        part = Part(PackURI(f"/word/{kind}s.xml"), "application/xml", content, document.part.package)
        document.part.relate_to(part, f"http://schemas.openxmlformats.org/officeDocument/2006/relationships/{kind}s")
    document.save(path)
    return path


@pytest.mark.parametrize("name", BODIES)
def test_a_word_document_reads_as_with_its_changes_accepted(name, tmp_path):
    body, lines = BODIES[name]
    text, gaps = word.text_of(save_body(tmp_path / "a.docx", body))
    assert (list(filter(None, text.split("\n"))), gaps) == (lines, [])


def test_what_a_word_document_only_embeds_is_named(tmp_path):
    assert len(word.text_of(save_body(tmp_path / "a.docx", paragraph(NOT) + "<w:altChunk/>"))[1]) == 1


TOPICS = ["Overview", "Social security", "Related work", "Share capital", "Comments", "Hidden layers", "Results"]
PROSE = [" ".join(lines) for lines in documents(len(TOPICS))]


@pytest.mark.parametrize(
    "section",
    [
        '<section id="{id}"><h2>{title}</h2><p>{text}</p></section>',
        '<div class="section" id="{id}"><div><h2>{title}</h2></div><p>{text}</p></div>',
        '<div id="sec-{id}"><h2>2.1 {title}</h2><p>{text}</p></div>',
        '<h2 id="{id}">{title}</h2><p>{text}</p>',
    ],
)
def test_a_section_is_kept_whatever_its_topic(section, tmp_path):
    body = "".join(
        section.format(id=title.lower().replace(" ", "-"), title=title, text=text)
        for title, text in zip(TOPICS, PROSE, strict=True)
    )
    (tmp_path / "a.html").write_text(PAGE.format(body=body, charset="utf-8"))
    text, gaps = web_pages.text_of(tmp_path / "a.html", None)
    assert [line.removeprefix("2.1 ") for line in text.split("\n")] == [*chain(*zip(TOPICS, PROSE, strict=True))]
    assert not gaps


def read_page(body, tmp_path, layout=PAGE):
    """Returns what a page gives besides the prose around `body`, and the names of what is left out."""
    before, after = ("".join(f"<p>{text}</p>" for text in part) for part in (PROSE[2:5], PROSE[5:]))
    (tmp_path / "a.html").write_text(layout.format(body=before + body + after, charset="utf-8"))
    text, gaps = web_pages.text_of(tmp_path / "a.html", None)
    return [line for line in text.split("\n") if line not in PROSE[2:]], gaps


@pytest.mark.parametrize(
    "content",
    [
        *(f"<{tag}>not</{tag}>" for tag in ("time", "label", "button", "output", "ins", "s")),
        '<span class="author"><a class="message" href="/x">not</a></span>',
        "<kbd><button>not</button></kbd>",
        "<del>never</del> not",
        'not<span style="display:none"> ever</span><span class="note hidden"> ever</span><script>ever()</script>',
        "<math><mi>not</mi></math>",
    ],
)
@pytest.mark.parametrize("block", ["<p>{}</p>", "<ul><li>{}</li></ul>", "<figure><figcaption>{}</figcaption></figure>"])
def test_a_sentence_of_a_page_has_the_words_that_stand(block, content, tmp_path):
    (line,), gaps = read_page(block.format(f"The supplier is {content} liable."), tmp_path)
    assert (line.removeprefix("- "), gaps) == ("The supplier is not liable.", [])


@pytest.mark.parametrize(
    ("before", "tag", "text", "expected"),
    [
        ("10", "sup", "6", "10^6"),
        ("10", "sup", "-12", "10^-12"),
        ("5 km", "sup", "2", "5 km^2"),
        ("2", "sup", "n", "2^n"),
        ("101", "sub", "2", "101_2"),
        ("CO", "sub", "2", "CO2"),
        ("1", "sup", "st", "1st"),
        ("2", "sup", "e", "2e"),
        ("so.", "sup", "3", "so.3"),
        ("2019", "sup", "[3]", "2019[3]"),
        ("", "sup", "3", "3"),
    ],
)
def test_raised_and_lowered_text_keeps_its_meaning(before, tag, text, expected, tmp_path):
    body = f"<p>Part 1</p><p><b>{before}</b><{tag}>{text}</{tag}> it is.</p>"
    assert read_page(body, tmp_path)[0] == ["Part 1", f"{expected} it is."]
    shift = f'<w:vertAlign w:val="{"superscript" if tag == "sup" else "subscript"}"/>'
    body = paragraph(words(before), *(words(character, shift) for character in text))
    assert word.text_of(save_body(tmp_path / "a.docx", body))[0].strip() == expected


@pytest.mark.parametrize(
    ("in_word", "in_page", "expected"),
    [
        ("3<f><fPr/><num>1</num><den>2</den></f>", "<mn>3</mn><mfrac><mn>1</mn><mn>2</mn></mfrac>", "3 1/2"),
        (
            "<f><num>a+b</num><den><sSup><e>10</e><sup>6</sup></sSup></den></f>",
            "<mfrac><mrow><mi>a</mi><mo>+</mo><mi>b</mi></mrow><msup><mn>10</mn><mn>6</mn></msup></mfrac>",
            "(a+b)/(10^6)",
        ),
        ("<rad><deg/><e>2</e></rad>", "<msqrt><mn>2</mn></msqrt>", "√2"),
        ("<d><e>1</e><e>2</e></d>", "<mo>(</mo><mn>1</mn><mo>|</mo><mn>2</mn><mo>)</mo>", "(1|2)"),
        (
            "<nary><sub>0</sub><sup>1</sup><e>x</e></nary>",
            "<msubsup><mo>∫</mo><mn>0</mn><mn>1</mn></msubsup><mi>x</mi>",
            "∫_0^1 x",
        ),
    ],
)
def test_an_equation_keeps_its_meaning(in_word, in_page, expected, tmp_path):
    assert read_page(f"<p>It is <math>{in_page}</math>.</p>", tmp_path)[0] == [f"It is {expected}."]
    equation = re.sub(r"(?<=>)[^<]+", r"<r><t>\g<0></t></r>", f"<oMath>{in_word}</oMath>")
    body = paragraph(words("It is "), re.sub("</?", r"\g<0>m:", equation), words("."))
    assert word.text_of(save_body(tmp_path / "a.docx", body))[0].strip() == f"It is {expected}."


def test_prose_that_is_left_out_amid_other_prose_is_named(tmp_path):
    body = f'<div class="related-party"><p>{PROSE[0]}</p><p>{PROSE[1]}</p></div>'
    body += '<h2>Part</h2><div id="comments"><p>What a reader thinks of it is no loss.</p></div>'
    assert read_page(body, tmp_path) == (["Part"], [repr(PROSE[0][:60])])


def test_a_page_without_landmarks_keeps_its_lists_but_not_its_menu(tmp_path):
    menu = "".join(f'<li><a href="/{topic}">{topic}</a></li>' for topic in TOPICS)
    layout = f"<html><body><div><ul>{menu}</ul></div>{{body}}<p><button>Share</button></p></body></html>"
    assert read_page(f"<div><ul><li>{PROSE[0]}</li></ul></div>", tmp_path, layout) == ([f"- {PROSE[0]}"], [])


def test_a_section_that_is_left_out_is_named(tmp_path):
    body = "".join(f"<h2>Part</h2><p>{text}</p>" for text in PROSE[2:])
    body += f'<div class="newsletter"><h2>Our news</h2><p>{PROSE[0]}</p></div><aside><h2>Ads</h2>{PROSE[1]}</aside>'
    (tmp_path / "a.html").write_text(PAGE.format(body=body, charset="utf-8"))
    (message,) = unread(maskwright.prepare(tmp_path / "a.html", tmp_path / "out").findings)
    assert "a.html, 1 section" in message
    assert "Our news" in message


@pytest.mark.parametrize(
    ("actual", "declared", "flag", "sentence"),
    [
        ("utf-8", "utf-8", "cp1252", "Die Größe der Tür."),
        ("utf-8", "iso-8859-1", None, "Die Größe der Tür."),
        ("cp1252", "iso-8859-1", None, "The “café” is open."),
        ("cp1251", "windows-1251", None, "Добрый день."),
        ("cp1251", "iso-8859-1", "cp1251", "Добрый день."),
        ("cp1251", "", "cp1251", "Добрый день. Set encoding: latin-1."),
        ("cp932", "Shift_JIS", None, "日本語の①です。"),
        ("cp1252", "utf-8", "cp1252", "The “café” is open."),
    ],
)
def test_a_page_is_read_in_its_own_encoding(actual, declared, flag, sentence, tmp_path):
    (tmp_path / "a.html").write_text(page([*PROSE, sentence], declared), encoding=actual)
    assert web_pages.text_of(tmp_path / "a.html", flag)[0].endswith(sentence)


@pytest.mark.parametrize(
    "start",
    [
        '<?xml version="1.0" encoding="windows-1251"?><html>',
        '<html><meta http-equiv="Content-Type" content="text/html; charset=windows-1251">',
        '<html><!-- <meta charset="koi8-r"> --><title>Я, charset=koi8-r</title><meta charset=windows-1251>',
    ],
)
def test_only_markup_declares_an_encoding(start, tmp_path):
    (tmp_path / "a.html").write_text(f"{start}<body><p>Добрый день.</p></body></html>", encoding="cp1251")
    assert web_pages.text_of(tmp_path / "a.html", None)[0] == "Добрый день."


def test_a_page_of_unknown_encoding_is_refused(tmp_path):
    folder = folder_of(tmp_path / "in", ".html", save_html)
    (folder / "old.html").write_text(page([*DOCUMENTS[0], "Set encoding: koi8-r."], ""), encoding="cp1252")
    with pytest.raises(maskwright.InputError, match=r"old\.html, line 4 .*--encoding"):
        maskwright.prepare(folder, tmp_path / "out")
    assert maskwright.prepare(folder, tmp_path / "out", encoding="cp1252").documents == 7


def prepare_after(code, source, tmp_path, *flags):
    """Runs `prepare` in a process with a temporary folder of its own."""
    (tmp_path / "tmp").mkdir()
    script = f"import os, resource\n{code}\nfrom maskwright.cli import main; main()"
    command = [sys.executable, "-B", "-c", script, "prepare", source, "--out", tmp_path / "out", "--json", *flags]
    return subprocess.run(command, env=os.environ | {"TMPDIR": str(tmp_path / "tmp")}, capture_output=True)


def test_a_killed_command_leaves_no_text_behind(tmp_path):
    kill = "from maskwright.data.corpus import build; build.scan = lambda *_: os.kill(os.getpid(), 9)"
    assert prepare_after(kill, folder_of(tmp_path / "in", ".html", save_html), tmp_path, "--dedup").returncode == -9
    assert not list((tmp_path / "tmp").iterdir())
    assert not [path for path in (tmp_path / "out").rglob("*") if path.is_file() and b"Caf" in path.read_bytes()]


@pytest.mark.parametrize(("suffix", "place"), [(".html", "tmp"), (".txt", "out")])
def test_a_disk_without_room_is_named(suffix, place, tmp_path):
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))"
    done = prepare_after(limit, folder_of(tmp_path / "in", suffix, save_html), tmp_path)
    error = json.loads(done.stdout)["error"]
    assert error["code"] in ("low-disk", "write-failed")
    assert str(tmp_path / place) in error["message"]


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
