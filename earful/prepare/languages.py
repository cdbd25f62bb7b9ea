"""Telling folders of languages from folders of speakers."""

import re
from collections.abc import Collection

_NAMES = """
afrikaans akan albanian amharic arabic armenian assamese asturian azerbaijani bambara bangla bashkir basque
belarusian bengali bhojpuri bosnian breton bulgarian burmese cantonese catalan cebuano chichewa chinese
chuvash cornish croatian czech danish dari dhivehi dutch english esperanto estonian faroese farsi filipino
finnish flemish french frisian fula gaelic galician georgian german greek guarani gujarati hakka hausa
hawaiian hebrew hindi hokkien hungarian icelandic igbo indonesian irish italian japanese javanese kabyle
kannada kazakh khmer kinyarwanda korean kurdish kyrgyz lao latin latvian lingala lithuanian luganda
luxembourgish macedonian maithili malagasy malay malayalam maltese mandarin maori marathi mongolian nepali
norwegian occitan odia oriya oromo pashto persian polish portuguese punjabi quechua romanian romansh russian
sanskrit serbian sesotho setswana shona sindhi sinhala slovak slovene slovenian somali spanish sundanese
swahili swedish tagalog tajik tamil tatar telugu thai tibetan tigrinya turkish turkmen twi ukrainian urdu
uyghur uzbek vietnamese welsh wolof xhosa yiddish yoruba zulu
"""
_CODES = """
ab af am ar as az ba be bg bn bo br bs ca cs cv cy da de dv ee el en eo es et eu fa ff fi fo fr fy ga gd gl
gn gu ha he hi hr ht hu hy ia id ig is it ja jv ka kk km kn ko ku kw ky la lb lg ln lo lt lv mg mi mk ml mn
mr ms mt my nb ne nl nn no ny oc om or pa pl ps pt qu rm ro ru rw sa sd si sk sl sn so sq sr st su sv sw ta
te tg th ti tk tl tn tr tt tw ug uk ur uz vi wo xh yi yo zh zu amh ara ast cat ceb ces ckb cmn cym deu ell
eng eus fas fil fra gle hau heb hin hsb hun ibo ind ita jpn kab kmr kor lug nld nor pol por rus spa swa swe
swh tel tha tur ukr urd vie xho yor yue zho zul
"""
_NAME = re.compile(rf"(?:mls_)?(?:{'|'.join(_NAMES.split())})")
_CODE = re.compile(rf"(?:{'|'.join(_CODES.split())})(?:[-_][a-z]{{2}})?")
_STATED = re.compile(r"(?:language|lang|locale)=(.+)", re.I)


def languages_among(names: Collection[str], hold_audio: bool) -> dict[str, str]:
    """The language of each folder, if these folders are languages.

    A code may be a speaker's initials, so codes must be more of the names, and all if they `hold_audio`.
    """
    if stated := {name: found[1] for name in names if (found := _STATED.fullmatch(name))}:
        return stated
    spelt = sum(bool(_NAME.fullmatch(name.lower())) for name in names)
    coded = sum(bool(_CODE.fullmatch(name.lower())) for name in names if not name.isupper())
    enough = 2 * spelt > len(names) or spelt + coded >= (1 if hold_audio else 0.75) * len(names)
    return {name: name for name in names} if enough and spelt + coded > 1 else {}
