"""Maps a raw query to its best keyword: the most specific one whose words are all in the query."""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tbstore.db.database import Database
from tbstore.keywords.arrays import GroupIndex, pack_pairs, select_top_per_group, sort_unique, unpack_pairs
from tbstore.keywords.inventory.vocabulary import read_known_keywords
from tbstore.utils.ids import normalize_id

MAX_QUERY_WORDS = 64
# A query need not contain a keyword's stop words, but they still distinguish two keywords.
STOP_WORDS = frozenset(re.split(" ", "a an and at by can do for from how i in is it my of on or the to what with"))
# A keyword's words may be about another topic if they are not consecutive in the query.
NON_PHRASE_WEIGHT = 0.6

_ACCENTS_AND_APOSTROPHES = re.compile("[\u0300-\u036f]|['\u2019]s\\b|['\u2019]")
# The trailing signs distinguish c++ and c# from c. The ranges are the vowel signs of Indic scripts and Thai.
_WORD = re.compile(r"(?:[^\W_]|[\u0900-\u0963\u0966-\u0e4e])+[+#]*")
# Chinese and Japanese put no spaces between words.
_CJK_RUN = re.compile("[\u3041-\u3096\u30a1-\u30fa\u30fc\u3400-\u9fff]+")


@lru_cache(maxsize=100_000)
def _strip_plural(word: str) -> str:
    """Return a stem that an English word shares with its plural."""
    if len(word) <= 3 or word == "news":
        return word
    word = re.sub(r"(?<=[^s])s$", "", word)
    word = re.sub(r"(?<=ss|ch|sh)e$|(?<=x)e$|(?<=^bus)e$", "", word)
    return re.sub(r"(?<=..[^aeiou])ie$", "y", word)


def _expand_to_ngrams(run: re.Match[str]) -> str:
    """Return the run's unigrams and bigrams, so that a run has all the tokens of its substrings."""
    text = run[0]
    return f" {text[0]} " + "".join(f"{first}{second} {second} " for first, second in pairwise(text))


def tokenize_text(text: str) -> tuple[str, ...]:
    """Return the words of `text`, without case, accents, punctuation or English plurals."""
    text = unicodedata.normalize("NFKD", text).casefold()
    text = _ACCENTS_AND_APOSTROPHES.sub("", text)
    # Recompose, because the remaining marks distinguish letters, as in the Japanese for "bus" and "pass".
    text = unicodedata.normalize("NFC", text)
    text = _CJK_RUN.sub(_expand_to_ngrams, text)
    return tuple(_strip_plural(word) if word.endswith(("s", "e")) else word for word in _WORD.findall(text))


def _join_phrase(words: Sequence[str]) -> str:
    """Join all but the stop words, with outer spaces so that a substring test matches only whole words."""
    return f" {' '.join(word for word in words if word not in STOP_WORDS)} "


def _tokenize_keywords(keywords: Sequence[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the sorted distinct words (n_words,), and each token's keyword index and word index (n_tokens,)."""
    # No word spans a space, and the fragments between spaces repeat, so each distinct one is tokenized once.
    fragment_lists = pc.split_pattern(pa.array(keywords, pa.large_string()), " ")
    fragments = fragment_lists.flatten().dictionary_encode()
    word_lists = pa.array(map(tokenize_text, fragments.dictionary.to_pylist()), pa.list_(pa.large_string()))
    word_indices, words = pd.factorize(word_lists.flatten().to_numpy(zero_copy_only=False), sort=True)
    rows, fragment_indices = GroupIndex(word_lists.offsets.to_numpy()).gather_rows(fragments.indices.to_numpy())
    keyword_indices = pc.list_parent_indices(fragment_lists).to_numpy()[fragment_indices]
    return words, keyword_indices, word_indices[rows]


class KeywordMatcher:
    """An inverted index from words to keywords."""

    def __init__(self, keywords: Sequence[str]) -> None:
        self._keywords = keywords
        self._keyword_set = frozenset(keywords)
        words, keyword, word = _tokenize_keywords(keywords)
        self.words_by_keyword = GroupIndex.from_labels(keyword, len(keywords)).split_values(words[word])

        keyword, word = unpack_pairs(sort_unique(pack_pairs(keyword, word)))
        frequencies = np.bincount(word)  # (n_words,) The number of keywords that contain each word.
        self._frequency_by_word = dict(zip(words, frequencies.tolist(), strict=True))

        # Each keyword is indexed under its rarest word only, which keeps the posting lists short.
        is_stop_word = np.isin(words, list(STOP_WORDS))
        content_rows = np.flatnonzero(~is_stop_word[word])
        rarest_rows = content_rows[select_top_per_group(keyword[content_rows], -frequencies[word[content_rows]], 1)]
        word, keyword = unpack_pairs(np.sort(pack_pairs(word[rarest_rows], keyword[rarest_rows])))
        posting_lists = GroupIndex.from_labels(word, len(words)).split_values(keyword)
        self._postings_by_word = dict(zip(words, posting_lists, strict=True))

    def iter_contained_keywords(self, query_words: Sequence[str]) -> Iterator[int]:
        """Yield the index of each keyword whose words, other than stop words, are all in `query_words`."""
        allowed_words = STOP_WORDS.union(query_words)
        for word in set(query_words):
            for index in self._postings_by_word.get(word, ()):
                if allowed_words.issuperset(self.words_by_keyword[index]):
                    yield index

    def match_query(self, query: str) -> str | None:
        """Return the keyword equal to `query`, or else the contained one with the largest sum of IDF, or None."""
        query = normalize_id(query)
        if query in self._keyword_set:
            return query
        query_words = tokenize_text(query)[:MAX_QUERY_WORDS]
        query_phrase = _join_phrase(query_words)
        keyword_count = len(self._keywords)

        def score_keyword(index: int) -> tuple[float, int, int]:
            words = self.words_by_keyword[index]
            idf = sum(math.log(1 + keyword_count / self._frequency_by_word[word]) for word in set(words) - STOP_WORDS)
            weight = 1 if _join_phrase(words) in query_phrase else NON_PHRASE_WEIGHT
            # Rounding makes ties independent of the set's iteration order.
            return round(idf * weight, 9), len(self._keywords[index]), -index

        best_index = max(self.iter_contained_keywords(query_words), key=score_keyword, default=None)
        return None if best_index is None else self._keywords[best_index]


def match_queries(database: Database, queries: str | Iterable[str]) -> list[str | None]:
    """Return the best of the store's keywords for each query, or None."""
    with database.open_connection() as connection:
        keywords = read_known_keywords(connection)
    matcher = KeywordMatcher(keywords)
    return list(map(matcher.match_query, [queries] if isinstance(queries, str) else queries))
