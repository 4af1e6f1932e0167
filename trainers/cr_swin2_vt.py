"""The trainers of CR-Swin2-VT."""

from crswin_nnunet.plans.presets import CR_SWIN2_VT, CR_SWIN2_VT_PAPER
from crswin_nnunet.plans.settings import CRSwin2VTRecipe, VATSettings
from crswin_nnunet.trainers.pretrained import load_swin_t
from crswin_nnunet.trainers.recipe import RecipeTrainer


class nnUNetTrainerCRSwin2VT(RecipeTrainer):
    preset = CR_SWIN2_VT
    recipe: CRSwin2VTRecipe

    def get_vat_settings(self) -> VATSettings | None:
        return self.recipe.vat if self.recipe.vat.weight > 0 else None

    def on_train_start(self) -> None:
        # A checkpoint or -pretrained_weights has initialised the trainer by now, and then Swin-T is not wanted.
        if not self.was_initialized:
            self.initialize()
            if self.recipe.pretrained:
                self.print_to_log_file(load_swin_t(self.unwrapped_network(), self.recipe.pretrained))
        super().on_train_start()


class nnUNetTrainerCRSwin2VTPaper(nnUNetTrainerCRSwin2VT):
    preset = CR_SWIN2_VT_PAPER
