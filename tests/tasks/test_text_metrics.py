import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer
from sacrebleu import BLEU

from maskwell.tasks.metrics.text import text_scores
from tests.helpers import tiny


@pytest.mark.parametrize(
    ("text", "other"),
    [
        ("Кошка сидит на тёплом окне", "Собака сидит на тёплом окне"),
        ("猫坐在温暖的窗台上。", "狗坐在温暖的窗台上。"),
        ("ねこがまどのそばにいる", "いぬがまどのそばにいる"),
        ("แมวนั่งอยู่ริมหน้าต่าง", "หมานั่งอยู่ริมหน้าต่าง"),
        ("बिल्ली खिड़की पर बैठी है", "कुत्ता खिड़की पर बैठी है"),
        ("القطة تجلس على النافذة الدافئة", "الكلب تجلس على النافذة الدافئة"),
        ("Größe der alten Tür messen", "Grüße der alten Tür messen"),
        ("ein alter Hund", "kein alter Hund"),
    ],
)
def test_a_text_in_any_script_scores_full_against_itself_and_less_with_a_word_changed(text, other):
    for same in (text, unicodedata.normalize("NFD", text)):
        assert list(text_scores([[text]], [same]).values()) == pytest.approx([100] * 4)
    assert all(0 < score < 99 for score in text_scores([[text]], [other]).values())


def test_chinese_bleu_is_sacrebleus_for_that_language():
    references = ["今天的天气很好，我们去了2个公园。", "他在Google工作了三年！"]
    texts = ["今天天气很好，我们去了2个花园。", "他在Google工作三年！"]
    expected = BLEU(tokenize="zh").corpus_score(texts, [references]).score
    assert text_scores([[each] for each in references], texts)["bleu"] == pytest.approx(expected)


ENGLISH = st.sampled_from([text for text in tiny.CORPUS if text.isascii() and text.count(" ") > 3])


@given(ENGLISH, ENGLISH)
def test_english_scores_are_the_libraries_own(reference, text):
    scores = text_scores([[reference]], [text])
    assert scores.pop("bleu") == BLEU().corpus_score([text], [[reference]]).score
    expected = RougeScorer(list(scores), use_stemmer=True).score(reference, text)
    assert scores == pytest.approx({name: 100 * each.fmeasure for name, each in expected.items()})
