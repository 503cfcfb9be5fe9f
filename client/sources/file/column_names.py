"""Heuristics on column names. They only supplement the evidence of a column's values."""

import re

_SITE = "client|site|hosp(ital)?|cent(re|er)|clinic|inst(itution)?|sch(ool)?|silo|node|device|lab"
_SITE += "|branch|store|district|region|city|county|state|country|prov(ider|ince)?|village|farm"
_SITE += "|facility|practice|cluster|comm(unity)?|firm|company|location|station|campus|town"
_PERSON = "subj(ect)?|pat(ient)?|participant|user|person|customer|writer|speaker|pupil|student"
_PERSON += "|child|kid|animal|individual|respondent|household|family|employee"
_CODE = "id|no|nr|nbr|num|number|code|name"
_CLASS = "labels?|class|diagnosis|species|category"
_SPAN = "(fu|surv(ival)?|event|obs|os|pfs|dfs|rfs|death|[a-z])? ?(time|days|months|years)"

_PATTERNS = {
    "site": rf"({_SITE}) ?({_CODE})?|({_CODE}) ({_SITE})",
    "person": rf"({_PERSON}) ?({_CODE})?|({_CODE}) ({_PERSON})|[a-z]?id|id(nr|num|code|no)",
    "code": r"(.* )?(id|uuid|guid|mrn|identifier|code|zip|(zip|post)code|rownames)|(id|unnamed) .*"
    r"|index|nr",
    "class": _CLASS,
    "target": rf"{_CLASS}|target|outcome|response|y",
    "time": r"(.* )?(time|timestamp|date|datetime|days?|weeks?|months?|years?|visit|age)( .*)?",
    "date": r"(.* )?([a-z]*date|datetime|datum|dt|dob|admitted|admission|discharged?|born|birthday"
    r"|enroll?ed|diagnosed)( .*)?",
    "follow-up": r".*follow ?up ?(time|days|months|years|length)?|time to (event|death)|tstop",
    "span": _SPAN,
    "event": r"status|event|cens(or|ored)?|death|dead|died|fu ?stat",
    "earlier": r".*(base|pre|prior|lag|last|init|start|0).*",
    "negative": r"(.* )?(no?|not|none?|false|neg(ative)?|absent|control|healthy|well|normal|benign"
    r"|alive|censored)( .*)?",
}


def split_words(name: str) -> list[str]:
    """Split `name` into lowercase words: `PatientID` and `patient_id` both give patient, id."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def is_name_of_kind(name: str, *kinds: str) -> bool:
    """Return whether all of `name` matches one of `kinds`, which are keys of `_PATTERNS`.

    For example, `site_id` is a site, and `days_at_site` is not.
    """
    return any(re.fullmatch(_PATTERNS[kind], " ".join(split_words(name))) for kind in kinds)


def is_identifier(name: str) -> bool:
    """Return whether `name` suggests the identifier of a site or a person, or a code."""
    return is_name_of_kind(name, "site", "person", "code")
