// Real training under real launchers. Those that listen on every interface get a private network.
#include "hosts.h"

namespace lockstep::shell_test {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::Each;
using ::testing::HasSubstr;
using OneMachine = WithTrainer;

TEST_F(OneMachine, F5AKilledRankIsNamedFirst) {
  for (const std::string rank : {"0", "2"}) {
    const Transcript result =
        run("lockstep-run -n 3 test_trainer fault=kill fault_step=2 fault_rank=" + rank);
    EXPECT_EQ(result.status, 1);
    const auto lines = lines_in(result.err);
    EXPECT_THAT(lines.at(0),
                AllOf(HasSubstr("rank " + rank + " was killed by SIGKILL"), HasSubstr("memory")));
    EXPECT_THAT(lines, Contains(AllOf(HasSubstr("error: "), HasSubstr(" rank " + rank))));
  }
}

TEST_F(OneMachine, ARunWithSharesEndsTheSameWithoutAGpuThatKeepsFailing) {
  const std::string trainer = " test_trainer shares=3 noisy=1 level=O2 half=fp16 rescue=1 ";
  succeed("lockstep-run -n 3" + trainer + "out=whole");
  const Transcript result = succeed("lockstep-run -n 3 --min-ranks 2" + trainer +
                                    "fault=bad_gpu fault_rank=0 fault_step=5");
  EXPECT_THAT(result.err, HasSubstr("rank 0 has failed twice in a row, so the run goes on with 2"));
  EXPECT_THAT(result.out, HasSubstr("rank 1 of 2 ended at step 12"));
  expect_same_checkpoint("whole", "run", 12);
}

TEST_F(OneMachine, F6AFrozenRankIsNamedAndEnded) {
  const Transcript result = run(R"sh(
    LOCKSTEP_HEARTBEAT_SECONDS=3 lockstep-run -n 2 --grace 1 \
      test_trainer fault=freeze fault_step=2 fault_rank=1)sh");
  EXPECT_EQ(result.status, 1);
  EXPECT_THAT(result.err, HasSubstr("lockstep-run: rank 1 did not respond"));
}

TEST_F(OneMachine, F7AnExceptionIsShownFirst) {
  for (const std::string rank : {"0", "2"}) {
    const Transcript result =
        run("lockstep-run -n 3 test_trainer fault=throw fault_step=2 fault_rank=" + rank);
    EXPECT_EQ(result.status, 1);
    const size_t verdict = result.err.find("lockstep-run: rank " + rank + " exited with status 1");
    ASSERT_NE(verdict, std::string::npos) << result.err;
    EXPECT_THAT(lines_in(result.err.substr(0, verdict)),
                AllOf(Each(::testing::StartsWith("[rank " + rank + "]")),
                      Contains(HasSubstr("error: the data is on fire"))));
  }
}

TEST_F(OneMachine, S11ARestartGoesOnFromTheCheckpoint) {
  succeed(R"sh(
    lockstep-run -n 3 --max-restarts 1 \
      test_trainer save_every=3 fault=kill fault_rank=0 fault_step=8)sh");
  expect_oracle_losses("run", step_range(7, 12, step_range(1, 8)));
}

TEST_F(OneMachine, BlameFollowsTheCauseAndWaitsForIt) {
  const Transcript result =
      run("lockstep-run -n 3 --grace 1 test_trainer fault=slow_throw fault_step=2 rescue=1");
  EXPECT_THAT(result.err, AllOf(HasSubstr("lockstep-run: rank 0 exited with status 1"),
                                HasSubstr("[rank 0] error: the data is on fire")));
  EXPECT_NE(text_of("run" + step_folder(2) + "/manifest.json"), "");
}

TEST_F(OneMachine, ARankThatFreezesAfterItsLastCollectiveIsEnded) {
  for (const std::string fault : {"freeze_at_end", "freeze_at_exit fault_step=12"}) {
    const Transcript result =
        run("rm -rf run; LOCKSTEP_HEARTBEAT_SECONDS=3 lockstep-run -n 2 --grace 1 test_trainer "
            "fault_rank=1 fault=" +
                fault,
            40);
    EXPECT_EQ(result.status, 1) << fault;
    EXPECT_THAT(result.err, HasSubstr("lockstep-run: rank 1 did not respond"));
  }
}

TEST_F(OneMachine, ARunEndsEvenIfItsTransfersCannotBeAborted) {
  const Transcript result = run(R"sh(
    LOCKSTEP_HEARTBEAT_SECONDS=3 lockstep-run -n 2 --grace 1000 test_trainer fault=stuck_abort fault_step=2)sh",
                                40);
  EXPECT_EQ(result.status, 1);
  EXPECT_THAT(result.err, HasSubstr("could not be aborted"));
}

TEST_F(OneMachine, AClosedOutputCostsNeitherTheSaveNorTheStatus) {
  succeed("set -o pipefail; lockstep-run -n 2 test_trainer steps=3 then steps=12 | true");
  expect_oracle_losses("run", step_range(1, 12));
}

TEST_F(OneMachine, ARestartLosesNoStepWithARescue) {
  // The survivors hear of it only after the grace.
  succeed(R"sh(
    lockstep-run -n 3 test_trainer out=whole
    lockstep-run -n 3 --max-restarts 1 --grace 1 test_trainer rescue=1 fault=kill_busy fault_step=8)sh");
  expect_oracle_losses("run", step_range(1, 12));
  expect_same_checkpoint("whole", "run", 12);
}

TEST_F(Hosts, TrainAsOneProcessWould) {
  succeed(in_network("rank 2 beta & a=$!; rank 1 alpha & b=$!; rank 0 alpha; all_succeed $a $b"));
  expect_oracle_losses("run", step_range(1, 12));
}

TEST_F(Hosts, SlurmsEnvironmentIsEnough) {
  succeed(in_network(R"sh(
    export SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2
    export SLURM_STEP_NODELIST=10.1.0.[1-2] SLURM_LOCALID=0
    SLURM_PROCID=1 on beta test_trainer &
    SLURM_PROCID=0 on alpha test_trainer; wait $!)sh"));
  expect_oracle_losses("run", step_range(1, 12));
}

TEST_F(Hosts, S11TorchrunRestartsFromTheCheckpoint) {
  if (!std::getenv("LOCKSTEP_PYTHON")) GTEST_SKIP() << "LOCKSTEP_PYTHON is not set";
  succeed(in_network(R"sh(
    torchrun alpha --standalone --nproc-per-node 2 --max-restarts 1 \
      test_trainer save_every=3 fault=kill fault_rank=0 fault_step=8)sh"));
  expect_oracle_losses("run", step_range(7, 12, step_range(1, 8)));
}

TEST_F(Hosts, TorchrunLosesAtMostAStepWithARescue) {
  if (!std::getenv("LOCKSTEP_PYTHON")) GTEST_SKIP() << "LOCKSTEP_PYTHON is not set";
  succeed(in_network(R"sh(
    torchrun alpha --standalone --nproc-per-node 3 --max-restarts 1 \
      test_trainer rescue=1 fault=kill_busy fault_step=8)sh"));
  expect_oracle_losses("run", step_range(1, 12));
}

TEST_F(Hosts, Rank0NeedNotOwnOrResolveItsAddress) {
  succeed(in_network(R"sh(
    export WORLD_SIZE=2 MASTER_PORT=29500 LOCKSTEP_RENDEZVOUS_SECONDS=20
    # As Kubeflow's operator says, which gives rank 0 "localhost".
    export PET_NNODES=2
    for own in appears-late 10.9.9.9 localhost; do
      RANK=1 MASTER_ADDR=alpha on beta test_trainer out=$own &
      RANK=0 MASTER_ADDR=$own on alpha test_trainer out=$own; wait $!
    done)sh"));
  for (const char* out : {"appears-late", "10.9.9.9", "localhost"})
    expect_oracle_losses(out, step_range(1, 12));
}

TEST_F(Hosts, AServiceThatPassesOnOnePortIsEnough) {
  if (!std::getenv("LOCKSTEP_PYTHON")) GTEST_SKIP() << "LOCKSTEP_PYTHON is not set";
  succeed(in_network(R"sh(
    ip -n beta address add 10.9.9.9/32 dev lo
    on beta "$LOCKSTEP_PYTHON" ')sh" CLUSTERS
                     R"sh(/port_forward.py' 10.9.9.9 10.1.0.1 29500 2>/dev/null &
    export WORLD_SIZE=2 MASTER_PORT=29500 MASTER_ADDR=10.9.9.9 LOCKSTEP_RENDEZVOUS_SECONDS=30
    RANK=1 on beta test_trainer &
    RANK=0 on alpha test_trainer; wait $!)sh"));
  expect_oracle_losses("run", step_range(1, 12));
}

TEST_F(Hosts, TorchrunSpansThemAndRestartsBoth) {
  if (!std::getenv("LOCKSTEP_PYTHON")) GTEST_SKIP() << "LOCKSTEP_PYTHON is not set";
  succeed(in_network(R"sh(
    both='--nnodes 2 --nproc-per-node 1 --max-restarts 3 --rdzv-backend c10d --rdzv-endpoint alpha'
    trainer='test_trainer save_every=3 fault=kill fault_rank=0 fault_step=8'
    # Beta's rank lingers, so its agent sees a change of membership, and counts no restart.
    torchrun beta $both sh -c "$trainer || exec sleep 600" &
    torchrun alpha $both $trainer; wait $!)sh"));
  expect_oracle_losses("run", step_range(7, 12, step_range(1, 8)));
}

TEST_F(Hosts, ARunWithSharesEndsTheSameWhenAnElasticTorchrunGainsAndLosesOne) {
  if (!std::getenv("LOCKSTEP_PYTHON")) GTEST_SKIP() << "LOCKSTEP_PYTHON is not set";
  succeed(in_network(R"sh(
    trainer='test_trainer shares=3 noisy=1 rescue=1 steps=100'
    on alpha $trainer out=whole
    # Without it, torchrun itself stalls when a node joins.
    export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
    elastic='--nnodes 1:2 --nproc-per-node 1 --max-restarts 9 --rdzv-backend c10d
             --rdzv-endpoint alpha --rdzv-conf last_call_timeout=1,keep_alive_interval=1'
    cat >node <<END
    echo \$WORLD_SIZE >>sizes-\$1
    [ \$1 = beta ] && echo \$PPID \$\$ >beta
    exec $trainer step_ms=200
END
    logged() { [ "$(cat run/log 2>/dev/null | wc -l)" -ge $1 ]; }
    torchrun alpha $elastic sh node alpha & alpha=$!
    await logged 3
    torchrun beta $elastic sh node beta &
    await test -s beta
    await logged $(($(wc -l <run/log) + 5))
    kill -9 $(cat beta)
    wait $alpha)sh"));
  EXPECT_THAT(text_of("sizes-alpha"), ::testing::MatchesRegex("1\n(2\n)+1\n"));
  expect_same_checkpoint("whole", "run", 100);
}

TEST_F(Hosts, MpirunOnOneAndOnBoth) {
  if (run("mpirun --version | grep 'Open MPI'").status != 0) GTEST_SKIP() << "no Open MPI here";
  const Transcript result = succeed(in_network(R"sh(
    on alpha mpirun --oversubscribe -n 2 test_trainer out=one
    on alpha mpirun --mca plm_rsh_agent remote-shell --bind-to none -n 3 -H alpha:1,beta:2 \
      -x MASTER_ADDR=alpha test_trainer out=both)sh"));
  EXPECT_THAT(result.out, AllOf(HasSubstr("rank 1 of 2"), HasSubstr("rank 2 of 3")));
  expect_oracle_losses("one", step_range(1, 12));
  expect_oracle_losses("both", step_range(1, 12));
}

class MpiProgram : public Hosts {
 protected:
  void SetUp() override {
    Hosts::SetUp();
    if (IsSkipped()) return;
    if (run("ldd $(command -v test_trainer) | grep libmpi && mpirun -V | grep 'Open MPI'").status !=
        0) {
      GTEST_SKIP() << "the trainer was built without Open MPI";
    }
  }

  std::string with_mpi(const std::string& script) const {
    return in_network(R"sh(
      export TRAINER_USES_MPI=1
      mpi() {
        on alpha mpirun --mca plm_rsh_agent remote-shell --mca btl tcp,self --mca pml ob1 \
          --mca btl_tcp_if_include front --mca oob_tcp_if_include front \
          --bind-to none --oversubscribe -x TRAINER_USES_MPI "$@"
      }
    )sh" + script);
  }
};

TEST_F(MpiProgram, NeedsNoAddressOrPort) {
  const Transcript result = succeed(with_mpi(R"sh(
    # As with Docker, both hosts have one address that leads nowhere.
    for host in alpha beta; do ip -n $host address add 172.17.0.1/32 dev lo; done
    mpi -n 2 test_trainer out=one steps=5 then steps=12
    mpi -n 2 test_trainer level=O2 out=half steps=5 then steps=12
    mpi -n 3 test_trainer level=O2 out=half3 steps=5 then steps=12
    mpi -n 3 -H alpha:1,beta:2 test_trainer out=both steps=5 then steps=12)sh"));
  EXPECT_THAT(result.out,
              AllOf(HasSubstr("rank 1 is local rank 1"), HasSubstr("rank 2 is local rank 0")));
  expect_oracle_losses("one", step_range(1, 12));
  expect_oracle_losses("both", step_range(1, 12));
  for (const char* out : {"half", "half3"}) expect_oracle_losses(out, step_range(1, 12), 0.02);
}

TEST_F(MpiProgram, NamesARankThatIsCutOff) {
  const Transcript result = run(with_mpi(R"sh(
    ip -n alpha link set back down
    mpi -n 2 -H alpha:1,beta:1 -x LOCKSTEP_INTERFACE=back test_trainer)sh"));
  EXPECT_NE(result.status, 0);
  EXPECT_THAT(result.err, HasSubstr("rank 1 reaches none of rank 0's IPv4 addresses"));
}

}  // namespace
}  // namespace lockstep::shell_test
