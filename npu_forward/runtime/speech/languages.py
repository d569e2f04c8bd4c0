"""The codes of Whisper's language tokens, and their English names."""

import re

_TABLE = """
    af:afrikaans am:amharic ar:arabic as:assamese az:azerbaijani ba:bashkir be:belarusian bg:bulgarian bn:bengali
    bo:tibetan br:breton bs:bosnian ca:catalan cs:czech cy:welsh da:danish de:german el:greek en:english es:spanish
    et:estonian eu:basque fa:persian fi:finnish fo:faroese fr:french gl:galician gu:gujarati ha:hausa haw:hawaiian
    he:hebrew hi:hindi hr:croatian ht:haitian_creole hu:hungarian hy:armenian id:indonesian is:icelandic it:italian
    ja:japanese jw:javanese ka:georgian kk:kazakh km:khmer kn:kannada ko:korean la:latin lb:luxembourgish ln:lingala
    lo:lao lt:lithuanian lv:latvian mg:malagasy mi:maori mk:macedonian ml:malayalam mn:mongolian mr:marathi ms:malay
    mt:maltese my:myanmar ne:nepali nl:dutch nn:nynorsk no:norwegian oc:occitan pa:punjabi pl:polish ps:pashto
    pt:portuguese ro:romanian ru:russian sa:sanskrit sd:sindhi si:sinhala sk:slovak sl:slovenian sn:shona so:somali
    sq:albanian sr:serbian su:sundanese sv:swedish sw:swahili ta:tamil te:telugu tg:tajik th:thai tk:turkmen
    tl:tagalog tr:turkish tt:tatar uk:ukrainian ur:urdu uz:uzbek vi:vietnamese yi:yiddish yo:yoruba yue:cantonese
    zh:chinese
"""
NAMES = dict(entry.replace("_", " ").split(":") for entry in _TABLE.split())
WITHOUT_SPACES = frozenset({"ja", "lo", "my", "th", "yue", "zh"})
_CODES = {name: code for code, name in NAMES.items()} | {
    "burmese": "my",
    "filipino": "tl",
    "mandarin": "zh",
    # Other codes for the same languages, among them the old ones that Java and Android still report.
    "cmn": "zh",
    "fil": "tl",
    "in": "id",
    "iw": "he",
    "ji": "yi",
    "jv": "jw",
    "nb": "no",
}
_NO_LANGUAGE = ("", "auto", "c", "posix", "und")


def code_of(language: str) -> str | None:
    """Whisper's code for a name, a tag such as "pt-BR" or a locale such as "de_DE.UTF-8". None means "detect it"."""
    whole = language.strip().lower()
    primary = re.split(r"[-_.@,;( ]", whole, maxsplit=1)[0]
    if primary in _NO_LANGUAGE:
        return None
    return _CODES.get(whole) or _CODES.get(primary, primary)
