"""GLM's calls: `<tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>`."""

from replique.text.replies.xml_calls import XmlCalls


class Glm47(XmlCalls):
    name = "glm47"
    call_markers = ("<tool_call>",)
    name_ends = ("<arg_key>", "</tool_call>", "\n")
    before_key = "<arg_key>"
    after_key = "</arg_key><arg_value>"
    value_end = "</arg_value>"
    after_arguments = "</tool_call>"
    end_of_turn = "<|observation|>"


class Glm45(Glm47):
    """Up to GLM-4.6, the name and each element end their line."""

    name = "glm45"
    after_name = "\n"
    after_key = "</arg_key>\n<arg_value>"
    after_value = "\n"
    separator = "\n"
