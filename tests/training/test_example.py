from examples import digits


def test_the_classifier_reaches_its_stated_accuracy():
    assert digits.main() >= 0.97
