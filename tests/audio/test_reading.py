import numpy as np
import pytest
from kit import write_audio

from earful.audio.reading import UnreadableAudio, read_audio


@pytest.mark.parametrize("rate", [8000, 16_000, 22_050, 44_100])
def test_any_window_is_a_slice_of_the_16_khz_mono_signal(tmp_path, rate):
    tone = 0.4 * np.sin(2 * np.pi * 440 * np.arange(2 * rate) / rate)
    path = str(write_audio(tmp_path / "a.flac", np.stack([tone, 0 * tone], 1), rate))
    expected = 0.2 * np.sin(2 * np.pi * 440 * np.arange(32_000) / 16_000)
    np.testing.assert_allclose(read_audio(path, 4321, 9000), expected[4321:13_321], atol=1e-3)
    np.testing.assert_allclose(read_audio(path, 320, 999, channel=0), 2 * expected[320:1319], atol=2e-3)
    with pytest.raises(UnreadableAudio, match="ends before"):
        read_audio(path, 31_000, 2000)
