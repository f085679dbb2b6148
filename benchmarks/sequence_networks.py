"""Small seeded networks for speech and text."""

from __future__ import annotations

import transformers
from torch import Tensor, nn
from torch_networks import Selected, SentenceEncoder, roughened

__all__ = ["CachedDecoder", "Recurrent", "T5Encoder", "gpt2", "llama", "small_bert", "wav2vec2", "whisper_encoder"]


class Recurrent(nn.Module):
    """Log probabilities of 29 letters for each frame, from two bidirectional layers, and their last states."""

    def __init__(self, cell: str) -> None:
        super().__init__()
        self.front = nn.Sequential(nn.Conv1d(80, 64, 5, stride=2, padding=2), nn.Hardtanh(0, 20))
        layers = {"lstm": nn.LSTM, "gru": nn.GRU}[cell]
        self.layers = layers(64, 96, num_layers=2, bidirectional=True, batch_first=True)
        self.letters = nn.Linear(2 * 96, 29)
        nn.init.normal_(self.letters.weight)  # By default every letter would be almost equally likely.

    def forward(self, spectrogram: Tensor) -> tuple[Tensor, Tensor]:
        frames, state = self.layers(self.front(spectrogram).transpose(1, 2))
        return self.letters(frames).log_softmax(-1), state[0] if isinstance(state, tuple) else state


class CachedDecoder(nn.Module):
    """One step of a two-layer language model: logits, then each layer's keys and values with the new tokens added."""

    def __init__(self, decoder: nn.Module) -> None:
        super().__init__()
        self.decoder = roughened(decoder)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        position_ids: Tensor,
        key_0: Tensor,
        value_0: Tensor,
        key_1: Tensor,
        value_1: Tensor,
    ) -> tuple[Tensor, ...]:
        cache = transformers.DynamicCache()
        cache.update(key_0, value_0, 0)
        cache.update(key_1, value_1, 1)
        step = self.decoder(input_ids, attention_mask=attention_mask, position_ids=position_ids, past_key_values=cache)
        return step.logits, *(tensor for layer in step.past_key_values.layers for tensor in (layer.keys, layer.values))


class T5Encoder(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        config = transformers.T5Config(
            vocab_size=vocabulary,
            d_model=128,
            d_kv=32,
            d_ff=256,
            num_layers=2,
            num_heads=4,
            feed_forward_proj="gated-gelu",
        )
        self.encoder = roughened(transformers.T5EncoderModel(config))

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        hidden: Tensor = self.encoder(input_ids, attention_mask=attention_mask).last_hidden_state
        return hidden


def whisper_encoder(frames: int) -> nn.Module:
    config = transformers.WhisperConfig(
        d_model=128,
        encoder_layers=2,
        encoder_attention_heads=4,
        encoder_ffn_dim=512,
        max_source_positions=frames // 2,
        init_std=0.08,
    )
    return roughened(Selected(transformers.models.whisper.modeling_whisper.WhisperEncoder(config), "last_hidden_state"))


def wav2vec2() -> nn.Module:
    config = transformers.Wav2Vec2Config(
        hidden_size=128, num_hidden_layers=2, num_attention_heads=4, intermediate_size=256, conv_dim=[64] * 7
    )
    return roughened(Selected(transformers.Wav2Vec2ForCTC(config), "logits"))


def gpt2(vocabulary: int) -> nn.Module:
    config = transformers.GPT2Config(
        vocab_size=vocabulary, n_embd=128, n_layer=2, n_head=4, initializer_range=0.08, bos_token_id=0, eos_token_id=0
    )
    return CachedDecoder(transformers.GPT2LMHeadModel(config))


def llama(vocabulary: int) -> nn.Module:
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=192,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=2,
        initializer_range=0.08,
    )
    return CachedDecoder(transformers.LlamaForCausalLM(config))


def small_bert(vocabulary: int) -> nn.Module:
    config = transformers.BertConfig(
        vocab_size=vocabulary,
        hidden_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        intermediate_size=512,
        initializer_range=0.08,
    )
    return SentenceEncoder(roughened(transformers.BertModel(config, add_pooling_layer=False)))
