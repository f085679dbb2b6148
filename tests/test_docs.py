import re

import generate_operators


def test_every_converted_operator_is_on_the_operators_page():
    """The host's list follows the installed onnx package, so only our own tables are compared."""

    def on_device(page):
        return re.findall(r"### Device .*?(?=\n#)", page, re.DOTALL)

    written = on_device(generate_operators.PAGE.read_text(encoding="utf-8"))
    assert len(written) == 2
    assert written == on_device(generate_operators.page()), "run docs/generate_operators.py"
