"""Writes tables as `xctrace export` does: a value is spelt out once, and referred to after that."""

from xml.sax.saxutils import escape, quoteattr

INTERVALS = (
    "metal-gpu-intervals",
    "start duration channel-name frame-number start-latency event-label process gpu cmdbuffer-id encoder-id",
)
ENCODERS = (
    "metal-application-encoders-list",
    "start duration thread process cmdbuffer-label encoder-label event-type encoder-id",
)
COUNTERS = (
    "metal-gpu-counter-intervals",
    "start duration counter-id name label value percent-value color gpu group-index is-percentage",
)


def process(name, pid):
    return ("process", f"{name} ({pid})", (("pid", pid, pid), ("device-session", "TODO", "TODO")))


def thread(tid, owner):
    return ("thread", f"Main Thread {tid:#x}", (("tid", hex(tid), tid), owner))


def label(text, owner):
    return ("formatted-label", f"{text} ( ... )", (("string", text, text), owner))


def export(*tables):
    """Each table is (schema, rows). A cell is None, a plain value, or (tag, fmt, a value or cells)."""
    ids = {}

    def cell(value):
        if value is None:
            return "<sentinel/>"
        tag, shown, content = value if isinstance(value, tuple) else (type(value).__name__, value, value)
        if value in ids:
            return f'<{tag} ref="{ids[value]}"/>'
        ids[value] = own = len(ids) + 1
        inner = "".join(map(cell, content)) if isinstance(content, tuple) else escape(str(content))
        return f'<{tag} id="{own}" fmt={quoteattr(str(shown))}>{inner}</{tag}>'

    nodes = []
    for (name, columns), rows in tables:
        schema = "".join(f"<col><mnemonic>{column}</mnemonic></col>" for column in columns.split())
        nodes.append(
            f"<node xpath='//trace-toc[1]/run[1]/data[1]/table[9]'><schema name=\"{name}\">{schema}</schema>"
        )
        nodes += [f"<row>{''.join(map(cell, row))}</row>\n" for row in rows]
        nodes.append("</node>")
    return f'<?xml version="1.0"?>\n<trace-query-result>\n{"".join(nodes)}</trace-query-result>\n'
