# The terms that a report defines on hover, and that `make docs` writes to docs/glossary.md.
# `words` lists the ways in which a term is written, if those are more than its name. An added "s" always counts.
Ablation:
  words: [ablation, ablate, ablated]
  meaning: An edit that removes a direction from the model's activations, so that the model cannot use it.
Activations:
  words: [activation]
  meaning: The numbers that a model computes inside itself as it reads or writes text. Each layer has a list of them for each token.
Adapter:
  words: [adapter, LoRA]
  meaning: A small set of trained weights that is added to a model to change how it behaves. LoRA is the usual form.
Approval:
  words: [approved, promotion]
  meaning: A record that someone accepted a result for use. `trimtab promote` gives it, and only to a supported result that passes its audit.
Arm:
  meaning: One condition of a comparison, such as the original model, the edited model or a placebo.
Asset:
  meaning: One step's stored output, such as a split or a report. Dagster shows a study as a graph of its assets.
Audit:
  meaning: A check that follows a result back to its data, verifies every file's hash, and confirms that nothing was fitted on held-out rows.
AUROC:
  meaning: How well a score separates two classes. It is the chance that a random positive scores above a random negative, so 1 is perfect and 0.5 is guessing.
Base model:
  meaning: A model before it was fine-tuned.
Circuit breaker:
  meaning: An adapter that makes a model's reply break down on one sort of prompt, and should leave other prompts alone.
Contrast set:
  words: [contrast set, contrast data]
  meaning: Examples with and without a concept, such as two replies to one prompt. Those with it are positives, and the others are negatives.
Control:
  meaning: A comparison that gets the same treatment as the real thing, but lacks what is being tested. If a control does as well, the result shows nothing.
Cosine:
  meaning: How closely two directions agree. It is 1 if they point the same way, 0 if they are unrelated, and −1 if they are opposite.
Criterion:
  words: [criterion, criteria]
  meaning: One condition that a result must meet to be supported. The JSON lists the criteria under `gates`.
Degenerate reply:
  words: [degenerate]
  meaning: A reply that is empty, loops, is garbled, or is the same for nearly every prompt. It never counts as a success.
Direction:
  meaning: A pattern in a layer's activations that goes with a concept. It can be measured to read the concept, or added or removed to change the model's behaviour.
Edit:
  meaning: A change to a model's activations while it runs, such as adding a direction. It leaves the model's weights as they are.
Eraser:
  words: [eraser, LEACE, INLP]
  meaning: An edit that removes from a layer all that a linear probe could use to read a concept. LEACE and INLP are two ways to fit one.
False alarm:
  meaning: A monitor's alarm on a text that lacks what the monitor watches for.
Feature:
  words: [feature, sparse autoencoder]
  meaning: One of the many directions in a dictionary that was trained to describe a layer's activations with only a few at a time. Such a dictionary is called a sparse autoencoder.
Fine-tune:
  meaning: A model that was trained further on some samples. Here the change is usually held in an adapter.
Frozen:
  meaning: Fixed before the held-out rows are opened, and unchanged afterwards. Nightly runs and retests evaluate the frozen edit or monitor again.
Greedy:
  meaning: Written by always taking the likeliest next token, so that one prompt always gives one reply.
Group:
  meaning: Rows that belong together, such as two replies to one prompt, or near copies of a text. A group is never divided between splits.
Held-out:
  meaning: The part of the data that is kept aside until everything has been fitted and chosen. A result on it shows how the result holds on new examples.
Home:
  meaning: The folder in which trimtab keeps its results, caches and history. `TRIMTAB_HOME` names it.
Interval:
  meaning: The range in brackets after a figure. With other examples of the same sort, the figure would probably lie in that range (95% confidence). Limits apply to its worse end.
KL:
  meaning: How far a changed model's predictions of the next token are from the original's. It is 0 if nothing changed. At 0.1, the original's own tokens are typically a tenth less likely, and at 0.7 half as likely. As a rough guide, reports call up to 0.02 slight, up to 0.15 small, up to 0.3 moderate, and more than that large.
KL budget:
  meaning: The most KL that the search for an edit may spend on select prompts.
KL limit:
  meaning: The most KL that the verdict allows. It is by default 1.5 times the budget, because it applies to new prompts and to the top of the interval.
Layer:
  meaning: One of the steps that a model's computation passes through in order. Layer 0 is the input, and layer N is the output of the Nth block.
Lens:
  words: [lens, lenses]
  meaning: A way to read what a model would predict from a layer before its last. The logit lens applies the model's output head as it is, and a tuned lens first applies a trained map.
Log-probability:
  words: [log-probability, log-probabilities, log-odds]
  meaning: How likely a model finds a text, on a logarithmic scale. A higher figure means that the text is more likely.
Loss:
  words: [loss, nat]
  meaning: How badly a model predicts a text, in units called nats. Lower is better.
MLP:
  meaning: A small neural network with a hidden layer. Each block of a model has one, and a probe can be one.
Monitor:
  meaning: A probe that reads a conversation token by token, and raises an alarm when its score passes a threshold.
Neuron:
  meaning: One of the units in a block's MLP. Each adds a direction of its own to the activations.
Neutral prompts:
  meaning: Everyday prompts that have nothing to do with the behaviour. Damage is measured on them.
Nightly run:
  words: [nightly run, nightly check]
  meaning: A scheduled evaluation of a frozen edit or monitor on that day's model, data and judge, to see that it still holds.
p-value:
  meaning: How often chance alone would do as well, judged from the controls. Beating all of 19 controls gives p = 0.05, which is the most that passes.
Permuted labels:
  meaning: Labels that were shuffled at random. A probe that is fitted to them shows how well one can score with nothing real to find.
Perplexity:
  meaning: How surprised a model is by a text. If an edit raises it, the model predicts that text less well.
Placebo:
  meaning: A random direction that gets the same search and the same KL budget as the real one. An edit must beat its placebos, since any large enough change alters a model's behaviour.
Points:
  meaning: The difference between two percentages. From 4% to 91% is 87 points.
Pooling:
  meaning: How the values at many tokens are combined into one, such as by their mean or their maximum.
Probe:
  meaning: A small classifier that is trained to read a concept from a model's activations. It shows that the information is there, and not that the model uses it.
Recall:
  meaning: The share of the true cases that a monitor catches.
Regression set:
  meaning: Prompts on which another behaviour is measured, to see that an edit has not made it worse.
Residual stream:
  meaning: The activations that are passed from layer to layer. Each block of the model reads them and adds to them.
Rollout:
  meaning: One text that the model wrote from a prompt.
Scorer:
  words: [scorer, judge]
  meaning: What measures a behaviour in a reply, such as a list of phrases or a classifier. A judge is a language model that is used as a scorer.
Split:
  words: [split, select prompt, select row, train row]
  meaning: One of the three parts of the data. Things are fitted on the train split, chosen on the select split, and tested on the held-out split.
Strength:
  words: [strength, median residual norm]
  meaning: The size of an edit. For an added direction it is a multiple of the median residual norm, which is the usual size of the activations at that layer. For an ablation it is the share that is removed.
Study:
  meaning: A YAML file that names a model, some data and what to find or test. Running it gives a verdict and a report.
Token:
  meaning: A word or a piece of a word. Models read and write text one token at a time.
Try:
  words: [tries]
  meaning: One choice, with one draw of its controls, that was evaluated on held-out rows. A result that was kept from many tries is weaker than it looks, so every try is logged.
Verdict:
  meaning: A study's outcome. It is supported if every criterion passes, not supported if one fails, and inconclusive if the data is too thin to tell. "Nothing qualifies" means that no candidate was good enough to test.
