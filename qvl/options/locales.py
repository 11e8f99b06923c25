"""The `locale` setting, which says how a country prints numbers and dates. Babel has that from Unicode's CLDR."""

import functools
import re
from typing import Any

from qvl.errors import QvlError

# English is printed in both orders, and "uk" is Ukrainian, which has a decimal comma.
_NEEDING_A_COUNTRY = ("en", "uk")


@functools.lru_cache(64)
def conventions_of(locale: str) -> set[str]:
    """Return a locale's decimal mark and its order of a date's parts, such as {",", "DMY"}."""
    from babel import Locale
    from babel.numbers import get_decimal_symbol

    parsed = Locale.parse(re.sub(r"(?i)^en_uk", "en_GB", locale.strip().replace("-", "_")))
    parts = re.findall("[dMy]", re.sub("'.*?'", "", parsed.date_formats["short"].pattern))
    return {get_decimal_symbol(parsed), "".join(dict.fromkeys(parts)).upper()}


def check_locale(locale: Any) -> None:
    """Raise `QvlError` unless this is None or the name of a locale."""
    if locale is None:
        return
    from babel import UnknownLocaleError

    try:
        if isinstance(locale, str) and locale.strip().lower() not in _NEEDING_A_COUNTRY and conventions_of(locale):
            return
    except (ValueError, UnknownLocaleError):
        pass
    raise QvlError(f"locale is {locale!r:.60}; give a language and a country, such as en_US, en_GB or de_CH")
