# TD7, with the settings of its paper, but for learning_starts and policy_checkpoints. See docs/td7.md.
name: td7
lr: 0.0003 # Adam's learning rate, for the encoder, the actor and the critics
gamma: 0.99 # the discount
batch_size: 256 # transitions in each update
width: 256 # the size of each hidden layer
embedding_size: 256 # the size of the embeddings of a state, and of a state with an action
learning_starts: 1000 # env steps of random play, before the first update
update_every_steps: 1 # env steps for which one update is owed
updates_at_once: 1 # updates each time that one is owed
policy_delay: 2 # critic updates for each of the actor
target_every_updates: 250 # updates between two copies to the target networks and the fixed encoder
exploration_noise: 0.1 # the deviation of the noise on actions, which run from -1 to 1
target_noise: 0.2 # the deviation of the noise on the target's actions
target_noise_clip: 0.5 # the largest size of that noise
priority_alpha: 0.4 # how strongly priorities count
huber_threshold: 1.0 # the TD error from which the loss is linear, and a transition's priority rises
imitation: auto # how strongly the actor is kept near given actions; auto is 0.1 under train.offline, and else 0
policy_checkpoints: false # learn between episodes, and let evaluation and exports play the policy whose worst episode was best
assessed_episodes: 20 # the most episodes that assess one policy, late in a run
assess_more_after_updates: 750000 # until then, one episode assesses each policy
max_assessed_steps: 2000 # steps of an episode after which learning waits no longer for its end
max_capacity: 1000000 # the most that replay.capacity=auto picks
