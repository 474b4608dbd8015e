"""The tools that the conversation in agent_conversation.py offers."""

from typing import Any

PATH = "The path, from the root of the project."
# Each tool's purpose and parameters. A parameter has a type or a list of choices, and is optional if it ends in "?".
TABLE: dict[str, tuple[str, dict[str, tuple[Any, str]]]] = {
    "read_file": (
        "Returns the text of a file. Use it before every edit. A long file can be read in parts.",
        {"path": ("string", PATH), "first_line?": ("integer", "Where to begin; the first line is 1.")},
    ),
    "write_file": (
        "Creates a file with the given text, or replaces all of a file. Folders are made as needed.",
        {"path": ("string", PATH), "text": ("string", "All that the file is to hold.")},
    ),
    "edit_file": (
        "Replaces one passage of a file. The old passage must occur exactly once, with the same white space.",
        {"path": ("string", PATH), "old": ("string", "The passage as it is."), "new": ("string", "Its replacement.")},
    ),
    "list_files": (
        "Lists the files in a folder, and in the folders below it. Ignored files are left out.",
        {"folder": ("string", PATH), "depth?": ("integer", "How many levels to go down.")},
    ),
    "search": (
        "Finds the lines that match a regular expression, and returns each with its file and its number.",
        {"pattern": ("string", "What to look for."), "ignore_case?": ("boolean", "Whether case does not matter.")},
    ),
    "run_tests": (
        "Runs the tests, and returns a summary with the details of each failure.",
        {"path?": ("string", "A file or a folder of tests."), "stop_early?": ("boolean", "Stop at the first failure.")},
    ),
    "lint": (
        "Checks the style and the types of the code, and returns each finding with its place.",
        {"path": ("string", PATH), "checker?": (["style", "types", "both"], "Which check to run.")},
    ),
    "format_code": (
        "Lays a file out in the project's style. It never changes what the code does.",
        {"path": ("string", PATH), "line_length?": ("integer", "The most characters in a line.")},
    ),
    "rename_symbol": (
        "Renames a function, a class or a variable, and every use of it in the project.",
        {"old_name": ("string", "Its name now."), "new_name": ("string", "The name that it is to have.")},
    ),
    "find_definition": (
        "Returns the file and the line where a name is defined, with its signature and its docstring.",
        {"name": ("string", "The name, perhaps with its module."), "kind?": (["function", "class"], "What it is.")},
    ),
    "move_file": (
        "Moves or renames a file, and corrects the imports that name it.",
        {"source": ("string", PATH), "destination": ("string", "Where it is to be.")},
    ),
    "delete_file": (
        "Deletes a file. Use it only when the user has asked for that.",
        {"path": ("string", PATH), "reason": ("string", "Why it must go, for the log.")},
    ),
    "git_diff": (
        "Shows the changes that are not committed yet, as a unified diff.",
        {"path?": ("string", PATH), "staged?": ("boolean", "Show only what is staged.")},
    ),
    "git_log": (
        "Lists recent commits, each with its hash, its date and its subject.",
        {"count": ("integer", "How many to list."), "path?": ("string", "Only those that touch this path.")},
    ),
    "git_commit": (
        "Commits all changes. The message needs a short subject in the imperative.",
        {"message": ("string", "The message of the commit."), "sign?": ("boolean", "Whether to sign it.")},
    ),
    "git_branch": (
        "Creates a branch, switches to one, or deletes one that has been merged.",
        {"action": (["create", "switch", "delete"], "What to do."), "name": ("string", "The name of the branch.")},
    ),
    "install_package": (
        "Adds a package to the project's environment and to its list of dependencies.",
        {"name": ("string", "The name of the package."), "version?": ("string", "The least version that will do.")},
    ),
    "open_issue": (
        "Records a problem in the project's tracker, and returns its number.",
        {"title": ("string", "One line."), "priority": (["low", "normal", "high"], "How urgent it is.")},
    ),
    "add_todo": (
        "Adds a step to your plan, which the user can see.",
        {"step": ("string", "What is to be done."), "position?": ("integer", "Its place in the plan.")},
    ),
    "measure_coverage": (
        "Runs the tests, and reports which lines they never reach.",
        {"path": ("string", PATH), "least?": ("number", "The share below which a file is reported.")},
    ),
    "profile": (
        "Runs a script, and reports the functions in which it spends the most time.",
        {"script": ("string", PATH), "order?": (["own", "total", "calls"], "How to sort the functions.")},
    ),
    "read_docs": (
        "Returns the documentation of a module or a function from one of the installed packages.",
        {"name": ("string", "Its full name, with dots."), "with_source?": ("boolean", "Whether to add its code.")},
    ),
    "git_blame": (
        "Shows which commit last changed each line of a file, with its author and its date.",
        {"path": ("string", PATH), "line?": ("integer", "Show only the lines around this one.")},
    ),
    "ask_user": (
        "Puts one question to the user, and waits for the answer.",
        {"question": ("string", "The question."), "is_urgent?": ("boolean", "Whether work must wait for it.")},
    ),
}


def tool_of(name: str) -> dict[str, Any]:
    purpose, parameters = TABLE[name]
    properties = {
        key.rstrip("?"): ({"type": kind} if isinstance(kind, str) else {"type": "string", "enum": kind})
        | {"description": meaning}
        for key, (kind, meaning) in parameters.items()
    }
    schema = {"type": "object", "properties": properties, "required": [key for key in parameters if "?" not in key]}
    return {"type": "function", "function": {"name": name, "description": purpose, "parameters": schema}}


TOOLS = list(map(tool_of, TABLE))
