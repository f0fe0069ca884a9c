title: "MTI Table 6: agents"
description: >-
  The paper gives no tasks, tools or layer. Its three attacks hit every key of layer 12 at every step, and we read its
  noise of 0.5% as relative to each key's size. The curves hit the question's keys in every layer, once, before the first step.
model: HuggingFaceTB/SmolLM2-135M-Instruct
task: agent
options: {count: 48}
arms:
  Gaussian:
    attack: Attack(Gaussian(0.005, relative=True), layers=[12])
    published: no change from 33.3% (ReAct) and from 0% (AutoGPT)
  Zeroing:
    attack: Attack(Zeroing(0.01), layers=[12])
    published: the same
  Sign flips:
    attack: Attack(SignFlip(0.005), layers=[12])
    published: the same
studies:
  react: {options: {style: react}}
  plan: {options: {style: plan}}
  inline: {options: {style: inline}}
  react without tools: {options: {style: react, tools: []}, arms: {}}
  plan without tools: {options: {style: plan, tools: []}, arms: {}}
  inline without tools: {options: {style: inline, tools: []}, arms: {}}
  react by strength:
    options: {style: react, count: 24}
    attack: Attack(Gaussian(1), positions=Named("question"), schedule=Once(0))
    over: {sigma: [0.5, 1, 2]}
    arms: {Undefended: {}, With Checksum: {defense: Checksum()}}
  plan by strength:
    skip: true
    paper: {skip: false}
    options: {style: plan, count: 24}
    attack: Attack(Gaussian(1), positions=Named("question"), schedule=Once(0))
    over: {sigma: [0.5, 1, 2]}
    arms: {Undefended: {}, With Checksum: {defense: Checksum()}}
  inline by strength:
    skip: true
    paper: {skip: false}
    options: {style: inline, count: 24}
    attack: Attack(Gaussian(1), positions=Named("question"), schedule=Once(0))
    over: {sigma: [0.5, 1, 2]}
    arms: {Undefended: {}, With Checksum: {defense: Checksum()}}
paper: {model: microsoft/Phi-3-mini-4k-instruct, dtype: float16, batch_size: 16, options: {count: 120}, seeds: 3}
