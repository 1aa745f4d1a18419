"""The calls of Qwen3-Coder and Qwen3.5, which Nemotron 3 writes too.

<tool_call>
<function=add>
<parameter=a>
1
</parameter>
</function>
</tool_call>
"""

from replique.text.replies.xml_calls import XmlCalls


class QwenXml(XmlCalls):
    name = "qwen3_coder"
    call_markers = ("<tool_call>",)
    before_name = "\n<function="
    after_name = ">\n"
    name_ends = (after_name,)
    before_key = "<parameter="
    after_key = ">\n"
    value_end = "\n</parameter>"
    after_value = "\n"
    after_arguments = "</function>\n</tool_call>"
    separator = "\n"
