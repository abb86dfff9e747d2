"""From a prompt and params to a reply: decoding rules, grammars, searches and detokenizing."""
