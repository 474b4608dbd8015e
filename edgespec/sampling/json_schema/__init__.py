"""From a JSON schema to a grammar that bars only what is invalid.

    schema --cleaning--> a well-formed schema --reader--> shapes --writer--> rules in Lark
                                 |
                                 +--validation--> the verdict on a finished reply

llguidance has a compiler of its own. It rounds numbers to doubles, bars most escapes in a string, fixes the order of
keys, and knows no notation but JSON.
"""
