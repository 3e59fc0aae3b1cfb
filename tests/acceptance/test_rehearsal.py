"""The acceptance run with the real binary: on the CPU, on the stand-in driver, and with a broken kernel."""

import hashlib

from runs import BATON, PATIENT, AcceptanceTest, standin

MODELS = ["dense", "dense-q8_0", "mixture", "mixture-fp8", "hybrid", "deepseek"]


class Rehearsal(AcceptanceTest):
    def test_every_part_holds_on_the_cpu(self) -> None:
        run = self.accept(BATON, f"--device cpu {PATIENT} --commit abc")
        self.assert_held(run)
        self.assertEqual(run.report["commit"], "abc")
        self.assertEqual(run.report["binary_sha256"], hashlib.sha256(BATON.read_bytes()).hexdigest())
        self.assertEqual(len(run.parts["main"]["stages"]), 2)
        for model in MODELS:
            ours, yardstick = run.parts["accuracy"][model]["long_prompt"]["median"]
            self.assertTrue(0 < ours < yardstick < 0.2, model)
            self.assertEqual(list(run.parts["bits"][model].values()).count("same"), 7, model)
        rows = run.parts["speed"]["rows"]
        self.assertEqual(sorted(rows), [f"G{number}" for number in range(1, 8)])
        for name, row in rows.items():
            self.assertTrue(row["times_baseline"] > 0 and row["slowest_kernels"] and name in run.printed, name)
        # So small a model is far from any ceiling, which is no failure.
        self.assertFalse(rows["G1"]["met"])
        self.assertEqual(list(self.work.iterdir()), [])

    def test_doctor_and_the_main_job_hold_on_the_stand_in(self) -> None:
        run = self.accept(BATON, f"{PATIENT} --parts doctor,main,timings", **standin())
        self.assert_held(run)
        self.assertGreater(run.parts["doctor"]["comparisons"], 20)
        self.assertGreater(len(run.parts["timings"]["microseconds"]), 10)
        self.assertIn("Every kernel agrees", run.log)
        main = run.parts["main"]
        self.assertTrue(all("Stand-in" in stage["device"] for stage in main["stages"]))
        self.assertTrue(main["alone"]["accepted_drafts"] and main["alone"]["rejected_drafts"] and main["graph_reuses"])

    def test_a_broken_kernel_fails_the_run(self) -> None:
        # The kernels are text in the binary. This makes SiLU up to a tenth too small.
        binary, right, wrong = BATON.read_bytes(), b"x * fast_inverse(1.0f +", b"x * fast_inverse(1.1f +"
        self.assertIn(right, binary)
        broken = self.folder / "broken"
        broken.write_bytes(binary.replace(right, wrong))
        flags = f"{PATIENT} --parts accuracy --models dense --keep"

        sound = self.accept(BATON, flags, **standin())
        self.assert_held(sound)
        run = self.accept(broken, flags, **standin())
        self.assert_failed(run, "accuracy", "dense/long_prompt: median")
        # The second run found the checkpoint that the first had kept.
        self.assertEqual(["checkpoints" in each.parts["accuracy"] for each in (sound, run)], [True, False])
